"""Where each framework's resize reads its input, along one axis of `old` pixels that becomes `new`."""

from collections.abc import Callable

import numpy as np

from jdl._base import checks
from jdl._base.errors import JdlError

# For each framework, the mode of ONNX that its bilinear resize follows.
_FRAMEWORKS = {
    "pytorch": "half_pixel",
    "pytorch_align_corners": "align_corners",
    "opencv": "half_pixel",
    "tensorflow1": "asymmetric",
    "tensorflow1_align_corners": "align_corners",
    "tensorflow2": "half_pixel",
}
_ONNX_MODES = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
)
_TIE = 1e-6  # ONNX Runtime takes a position this near to a half as a tie
_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda position: np.ceil(position - 0.5 - _TIE),
    "round_prefer_ceil": lambda position: np.floor(position + 0.5 + _TIE),
}


def check_rule(op: str, method: str, rule: str | None, rounding: str | None) -> None:
    checks.choice(op, "method", method, ("nearest", "bilinear"))
    if rule is not None:
        checks.choice(op, "rule", rule, (*_FRAMEWORKS, *_ONNX_MODES))
    elif method == "bilinear":
        raise JdlError(f"{op}: frameworks differ in a bilinear resize, so name a rule: {', '.join(_FRAMEWORKS)}")
    if method == "nearest" and rule == "pytorch_align_corners":
        raise JdlError(f'{op}: PyTorch has no nearest resize with align_corners; its "nearest" is rule="pytorch"')
    if method == "nearest" and rule in _ONNX_MODES:
        if rounding is None:
            raise JdlError(f"{op}: a nearest resize by ONNX's rule {rule!r} needs a rounding: {', '.join(_ROUNDINGS)}")
        checks.choice(op, "rounding", rounding, _ROUNDINGS)
    elif rounding is not None:
        raise JdlError(f"{op}: rounding is only for a nearest resize by one of ONNX's rules: {', '.join(_ONNX_MODES)}")


def source_positions(rule: str, old: int, new: int, scale: float | None, dtype: type = np.float64) -> np.ndarray:
    """Returns each output pixel's position in the input, where pixel k lies at k."""
    mode = _FRAMEWORKS.get(rule, rule)
    index: np.ndarray = np.arange(new, dtype=dtype)
    factor = dtype(new) / dtype(old) if scale is None else dtype(scale)
    if factor == 1 or (mode == "pytorch_half_pixel" and new == 1):
        position = index
    elif mode == "align_corners":
        position = index * (old - 1) / max(new - 1, 1)
    elif mode == "asymmetric":
        position = index / factor
    elif mode == "tf_half_pixel_for_nn":
        position = (index + 0.5) / factor
    elif mode == "half_pixel_symmetric":
        offset = dtype(old / 2) * (1 - new / (factor * old))
        position = (offset + (index.astype(np.float64) + 0.5) / factor - 0.5).astype(dtype)
    else:
        position = (index + 0.5) / factor - 0.5
    return position.clip(0, old - 1)


def nearest_pixels(rule: str, rounding: str | None, old: int, new: int, scale: float | None) -> np.ndarray:
    """Returns the input pixel that each output pixel copies. The dtypes and the order of operations decide ties."""
    index = np.arange(new, dtype=np.float32)
    step = np.float32(old) / np.float32(new) if scale is None else np.float32(1 / scale)
    if rounding is not None:
        pixels = _ROUNDINGS[rounding](source_positions(rule, old, new, scale, np.float32).astype(np.float64))
    elif rule == "opencv":
        pixels = np.arange(new) * (1 / (scale or new / old))
    elif rule == "tensorflow2":
        pixels = (index + 0.5) * step
    elif rule == "tensorflow1_align_corners":
        pixels = (index * (np.float32(old - 1) / np.float32(max(new - 1, 1)))).astype(np.float64) + 0.5
    else:
        pixels = index * step
    return np.minimum(pixels.astype(np.int32), old - 1)
