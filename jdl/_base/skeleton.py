"""The keypoints that each object of a pose data set has."""

from typing import NamedTuple


class Skeleton(NamedTuple):
    points: int
    has_visibility: bool = True  # the labels say which points are labelled, and a head predicts that too
    flip: tuple[int, ...] | None = None  # the points' order in a mirrored image
    sigmas: tuple[float, ...] | None = None  # of OKS
