"""The keypoints that each object of a pose data set has."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from jdl._base.errors import DataError

MAX_POINTS = 10_000
_COCO_SIGMAS = (0.026, *(sigma for sigma in (0.025, 0.035, 0.079, 0.072, 0.062, 0.107, 0.087, 0.089) for _ in "lr"))
_SIDE = re.compile(r"left|right|(?<![a-z])[lr](?![a-z])")
_OTHER_SIDE = {"left": "right", "right": "left", "l": "r", "r": "l"}


class Skeleton(NamedTuple):
    """The keypoints that each object has.

    Attributes:
        points: their number.
        has_visibility: the labels say which points are labelled, and a head predicts that too.
        flip: their order in a mirrored image, which swaps left and right. Without it, images cannot be mirrored.
        sigmas: each point's tolerance in OKS. By default COCO's for 17 points with visibility, or else 1 / points.

    Example:
        >>> eyes_and_nose = jdl.data.Skeleton(3, flip=(1, 0, 2))
        >>> example = jdl.data.Example(np.zeros((48, 64)), [[0, 0, 1, 1]], [0], keypoints=np.ones((1, 3, 3)))
        >>> np.round(jdl.data.Dataset([example], ["face"], skeleton=eyes_and_nose).skeleton.sigmas, 2).tolist()
        [0.33, 0.33, 0.33]
    """

    points: int
    has_visibility: bool = True
    flip: tuple[int, ...] | None = None
    sigmas: tuple[float, ...] | None = None


def oks_sigmas(skeleton: Skeleton) -> tuple[float, ...]:
    if skeleton.sigmas is not None:
        return tuple(skeleton.sigmas)
    return _COCO_SIGMAS if skeleton[:2] == (17, True) else (1 / skeleton.points,) * skeleton.points


def completed(skeleton: Skeleton, where: object) -> Skeleton:
    """Checks a skeleton, and fills in its sigmas."""
    count = skeleton.points
    if not 1 <= count <= MAX_POINTS:
        raise DataError(f"{where}: there must be from 1 to {MAX_POINTS:,} keypoints, not {count}")
    flip = None if skeleton.flip is None else tuple(skeleton.flip)
    if flip is not None and (sorted(flip) != [*range(count)] or any(flip[int(j)] != i for i, j in enumerate(flip))):
        raise DataError(f"{where}: the flip order must hold each of 0 to {count - 1} once, swapped in pairs")
    sigmas = tuple(map(float, oks_sigmas(skeleton)))
    if len(sigmas) != count or not all(0 < sigma < math.inf for sigma in sigmas):
        raise DataError(f"{where}: there must be a sigma above 0 for each of the {count} keypoints")
    return Skeleton(count, skeleton.has_visibility, flip and tuple(map(int, flip)), sigmas)


def flip_by_names(names: Sequence[str]) -> tuple[int, ...] | None:
    """Pairs points such as left_eye and right_eye. Returns None unless the names settle the order."""
    names = [name.lower() for name in names]
    mirrored = [_SIDE.sub(lambda side: _OTHER_SIDE[side[0]], name) for name in names]
    if mirrored == names or set(mirrored) != set(names) or len(set(names)) < len(names):
        return None
    return tuple(map(names.index, mirrored))
