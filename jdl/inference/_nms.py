"""Per-class NMS on the host, where the result needs no fixed size."""

import numpy as np

from jdl._backend.overlaps import suppresses

_TURN = 128  # candidates whose overlaps are found at once, on the host


def nms_on_host(
    boxes: np.ndarray, scores: np.ndarray, least: float, overlap: float, exponent: float | None
) -> tuple[np.ndarray, np.ndarray]:
    """`nms` for one image with no cap. Returns the box index and the class of each detection, best first."""
    index, class_id = np.divmod(np.flatnonzero(scores > least), scores.shape[1])
    order = np.lexsort((index, class_id, -scores[index, class_id]))
    index, class_id = index[order], class_id[order]
    # A box suppresses the same others in each of its classes, so they are found once.
    distinct, place = np.unique(index, return_inverse=True)
    candidates, victims = boxes[distinct], dict[int, np.ndarray]()
    suppressed, kept = np.zeros((scores.shape[1], len(distinct)), bool), list[int]()
    for start in range(0, len(index), _TURN):
        turn = start + np.flatnonzero(~suppressed[class_id[start : start + _TURN], place[start : start + _TURN]])
        new = sorted(set(place[turn].tolist()) - victims.keys())
        victims |= zip(new, _victims(candidates[new], candidates, overlap, exponent), strict=True) if new else ()
        for at, box, label in zip(turn.tolist(), place[turn].tolist(), class_id[turn].tolist(), strict=True):
            if not suppressed[label, box]:
                suppressed[label][victims[box]] = True
                kept.append(at)
    return index[kept], class_id[kept]


def _victims(best: np.ndarray, others: np.ndarray, threshold: float, exponent: float | None) -> list[np.ndarray]:
    """For each of `best`, the indices of the others that it suppresses. Only boxes that touch it can be."""
    (x1, y1, x2, y2), edges = best.T[..., None], np.ascontiguousarray(others.T)
    rows, columns = np.nonzero((x1 < edges[2]) & (x2 > edges[0]) & (y1 < edges[3]) & (y2 > edges[1]))
    hits = suppresses(best[rows], others[columns], threshold, exponent)
    return np.split(columns[hits], np.searchsorted(rows[hits], np.arange(1, len(best))))
