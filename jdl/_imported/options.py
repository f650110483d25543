"""What a user says of a model whose files do not. This imports no JAX, as the command line needs it at once."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jdl._base.errors import JdlError

Numbers = float | Sequence[float]

_OPENCV = {"align_corners": False, "cubic": False, "area": False}
RESIZES: dict[str, dict[str, Any]] = {
    "stretch": {"letterbox": False, "pad_to_multiple": None},
    "area": {"letterbox": False, "pad_to_multiple": None, **_OPENCV, "area": True},
    "centred": {"letterbox": "centred"},
    "top_left": {"letterbox": "top_left"},
}


class UserConvention(NamedTuple):
    """The fields are arguments of `jdl.load`, but for the last two."""

    family: str | None = None
    mean: Numbers | None = None
    std: Numbers | None = None
    bgr: bool | None = None
    resize: str | None = None
    pad: float | None = None
    anchors: tuple[tuple[float, ...], ...] = ()
    size: tuple[int, int] | None = None
    keypoints: tuple[int, int] | None = None
    build: str | None = None  # names a function that builds the user's own architecture
    is_bare: bool = False  # leaves out even a family that the metadata names, so that all can be tried

    @property
    def has_pixels(self) -> bool:
        return any(each is not None for each in (self.mean, self.std, self.bgr, self.resize, self.pad))

    def pixels(self, source: object, usual: Mapping[str, Any], channels: int) -> dict[str, Any]:
        """The `usual` fields of a DetectorSpec, changed as the user says. The user's numbers go from 0 to 255."""
        fields = dict(usual) if self.bgr is None else with_order(usual, self.bgr)
        for name, value in (("mean", self.mean), ("std", self.std)):
            if value is not None:
                fields[name] = _fractions(source, name, value, channels)
        if self.pad is not None:
            if not isinstance(self.pad, int | float) or not 0 <= self.pad <= 255:
                raise JdlError(f"{source}: pad must be a grey from 0 to 255, not {self.pad!r}")
            fields["pad_value"] = self.pad / 255
        return fields | (RESIZES[self.resize] if self.resize else {})


def anchor_pairs(anchors: object) -> tuple[tuple[float, ...], ...]:
    try:
        array = np.array(anchors, float).reshape(-1, 2)
    except (TypeError, ValueError):
        array = np.empty((0, 2))
    if not len(array) or not ((array > 0) & np.isfinite(array)).all():
        raise JdlError("anchors must be pairs of a positive width and height in pixels, such as 10,14,23,27")
    return tuple(map(tuple, array.tolist()))


def with_order(fields: Mapping[str, Any], bgr: bool) -> dict[str, Any]:
    """The same pixels in this order of channels. Each colour keeps its mean and std."""
    turns = bgr != fields.get("bgr", False)
    turned = {key: fields[key][::-1] for key in ("mean", "std") if turns and isinstance(fields.get(key), tuple)}
    return {**fields, **turned, "bgr": bool(bgr)}


def _fractions(source: object, name: str, value: Numbers, channels: int) -> float | tuple[float, ...]:
    array = np.ravel(value)
    lowest = 0 if name == "std" else -math.inf
    if (
        array.dtype.kind not in "fiu"
        or not ((lowest < array) & (array < math.inf)).all()
        or len(array) not in (1, channels)
    ):
        sign = " positive" * (name == "std")
        raise JdlError(f"{source}: {name} must be one{sign} number, or one for each of its {channels} channels")
    return tuple((array / 255).tolist()) if len(array) > 1 else array.item() / 255
