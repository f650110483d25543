"""NMS on the host, where the result needs no fixed size."""

from collections.abc import Callable

import numpy as np

from jdl._backend.overlaps import suppresses
from jdl_kernels import cpu

_BLOCK = 128  # the number of candidates whose overlaps are computed together

Rule = Callable[[np.ndarray, np.ndarray], np.ndarray]  # for pairs of indices, whether the first suppresses the second


def nms_on_host(
    boxes: np.ndarray, index: np.ndarray, group: np.ndarray, threshold: float, exponent: float | None
) -> np.ndarray:
    """Says which candidates are kept. Each is an `index` into `boxes` and a `group`, and they come best first."""
    if not cpu.unavailable():
        return cpu.suppress(boxes, index, group, threshold, exponent)
    return greedy(boxes, index, group, lambda best, other: suppresses(boxes[best], boxes[other], threshold, exponent))


@np.errstate(invalid="ignore", over="ignore")
def greedy(boxes: np.ndarray, index: np.ndarray, group: np.ndarray, rule: Rule) -> np.ndarray:
    """The same in NumPy. `rule` is asked only about pairs whose boxes touch."""
    victims: dict[int, np.ndarray] = {}  # A box suppresses the same others in each group, so they are found once.
    suppressed = np.zeros((group.max(initial=0) + 1, len(boxes)), bool)
    kept = np.zeros(len(index), bool)
    for start in range(0, len(index), _BLOCK):
        block = start + np.flatnonzero(~suppressed[group[start : start + _BLOCK], index[start : start + _BLOCK]])
        if new := sorted(set(index[block].tolist()) - victims.keys()):
            victims |= zip(new, _victims(np.array(new), boxes, rule), strict=True)
        for at, box, label in zip(block.tolist(), index[block].tolist(), group[block].tolist(), strict=True):
            if not suppressed[label, box]:
                suppressed[label][victims[box]] = True
                kept[at] = True
    return kept


def _victims(best: np.ndarray, boxes: np.ndarray, rule: Rule) -> list[np.ndarray]:
    """Returns, for each index in `best`, those of the boxes that it suppresses."""
    x1, y1, x2, y2 = boxes[best].T[..., None]
    edges = np.ascontiguousarray(boxes.T)
    rows, columns = np.nonzero((x1 < edges[2]) & (x2 > edges[0]) & (y1 < edges[3]) & (y2 > edges[1]))
    hits = rule(best[rows], columns)
    return np.split(columns[hits], np.searchsorted(rows[hits], np.arange(1, len(best))))
