"""What is known of a graph as a detector, beyond its nodes."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

from jdl._base.errors import JdlError

_LEAST_SCORE = 0.04


class UnknownConventionError(JdlError):
    """The user must name a family or the pixels, or has named ones that the graph does not admit."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Convention:
    family: str | None = None
    spec: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # DetectorSpec fields that override the family's
    anchors: tuple[tuple[float, ...], ...] = ()  # of raw YOLO maps: (width, height) in pixels, finest map first
    sigmas: tuple[float, ...] | None = None  # of a refitted pose head's loss
    original_size: int | None = None  # the width and the height that a DETR is told the original image has
    is_cut: bool = False  # its NMS was cut off
    refusal: str | None = None  # why no family applies

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def to_json(self) -> dict[str, Any]:
        fields = vars(self) | {"spec": dict(self.spec), "cut": self.is_cut, "is_cut": None}
        return {name: value for name, value in fields.items() if value}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        """Ignores the "strides" of older files, which are now read from the graph."""
        return cls(
            family=stored.get("family"),
            spec=dict(stored.get("spec", {})),
            anchors=tuple((float(width), float(height)) for width, height in stored.get("anchors", ())),
            sigmas=tuple(map(float, stored.get("sigmas") or ())) or None,
            original_size=stored.get("original_size") and int(stored["original_size"]),
            is_cut=bool(stored.get("cut")),
            refusal=stored.get("refusal"),
        )


def own_thresholds(score: object, iou: object) -> dict[str, float]:
    """Those of a file's NMS, as fields of a DetectorSpec. A score threshold near 0 is only there to measure mAP."""
    ranges = {"score_threshold": (score, _LEAST_SCORE), "iou_threshold": (iou, 0)}
    return {
        name: round(value, 6)
        for name, (value, least) in ranges.items()
        if isinstance(value, float) and least < value <= 1
    }
