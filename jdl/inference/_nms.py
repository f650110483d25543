"""Per-class NMS on the host, where the result needs no fixed size."""

import numpy as np

from jdl._backend.overlaps import suppresses

_BLOCK = 128  # the number of candidates whose overlaps are computed together


def nms_on_host(
    boxes: np.ndarray, scores: np.ndarray, score_threshold: float, iou_threshold: float, exponent: float | None
) -> tuple[np.ndarray, np.ndarray]:
    """Applies NMS to one image, with no cap. Returns the box index and the class of each detection, best first."""
    index, class_id = np.divmod(np.flatnonzero(scores > score_threshold), scores.shape[1])
    order = np.lexsort((index, class_id, -scores[index, class_id]))
    index = index[order]
    class_id = class_id[order]
    # A box suppresses the same others in each of its classes, so they are found once.
    distinct, place = np.unique(index, return_inverse=True)
    candidates = boxes[distinct]
    victims: dict[int, np.ndarray] = {}
    suppressed = np.zeros((scores.shape[1], len(distinct)), bool)
    kept: list[int] = []
    for start in range(0, len(index), _BLOCK):
        block = start + np.flatnonzero(~suppressed[class_id[start : start + _BLOCK], place[start : start + _BLOCK]])
        new = sorted(set(place[block].tolist()) - victims.keys())
        if new:
            victims |= zip(new, _victims(candidates[new], candidates, iou_threshold, exponent), strict=True)
        for at, box, label in zip(block.tolist(), place[block].tolist(), class_id[block].tolist(), strict=True):
            if not suppressed[label, box]:
                suppressed[label][victims[box]] = True
                kept.append(at)
    return index[kept], class_id[kept]


def _victims(best: np.ndarray, others: np.ndarray, threshold: float, exponent: float | None) -> list[np.ndarray]:
    """Returns, for each of `best`, the indices of the others that it suppresses. Only boxes that touch are tested."""
    x1, y1, x2, y2 = best.T[..., None]
    edges = np.ascontiguousarray(others.T)
    rows, columns = np.nonzero((x1 < edges[2]) & (x2 > edges[0]) & (y1 < edges[3]) & (y2 > edges[1]))
    hits = suppresses(best[rows], others[columns], threshold, exponent)
    return np.split(columns[hits], np.searchsorted(rows[hits], np.arange(1, len(best))))
