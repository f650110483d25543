"""Convolutions, pools, norms and resizing. Each takes and returns a channels-last array."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jdl import ops, ssd
from jdl._backend.windows import Padding
from jdl._base import checks
from jdl._base.errors import JdlError
from jdl._imported.graph import check_size
from jdl._imported.operators._operator import Array, fixed, integers, require, standardized

_MAX_WINDOW = 2**12  # for a side of a pool's window, and for any stride or dilation


def _steps(name: str, values: Sequence[int]) -> tuple[int, ...]:
    require(len(values) == 2, f"windows with {len(values)} axes")
    require(all(0 < each <= _MAX_WINDOW for each in values), f"{name} of {list(values)}")
    return tuple(values)


def _padding(auto_pad: str, pads: Sequence[int]) -> Padding:
    if auto_pad in ("NOTSET", ""):
        top, left, bottom, right = pads
        return (top, bottom), (left, right)
    return {"VALID": "VALID", "SAME_UPPER": "SAME", "SAME_LOWER": "SAME"}[auto_pad]


def _halves(totals: Sequence[int], more_after: bool) -> tuple[tuple[int, int], ...]:
    return tuple(
        (total // 2, total - total // 2) if more_after else (total - total // 2, total // 2) for total in totals
    )


def _same_lower(
    size: Sequence[int], window: Sequence[int], strides: Sequence[int], dilations: Sequence[int] = (1, 1)
) -> Padding:
    axes = zip(size, window, strides, dilations, strict=True)
    return _halves([max((taps - 1) * gap - (length - 1) % stride, 0) for length, taps, stride, gap in axes], False)


def conv_options(
    shape: Sequence[int],
    size: Sequence[int] = (),
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (1, 1),
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] = (0, 0, 0, 0),
    strides: Sequence[int] = (1, 1),
) -> dict[str, Any]:
    """Turns a Conv's attributes into the options of `ops.conv2d`. Only SAME_LOWER needs the input's `size`."""
    require(len(shape) == 4, f"a convolution with {len(shape) - 2} spatial axes")
    if kernel_shape is not None and tuple(kernel_shape) != tuple(shape[2:]):
        raise JdlError(f"its kernel_shape is {list(kernel_shape)}, but its kernel is {list(shape)}")
    options = {"strides": _steps("strides", strides), "kernel_dilation": _steps("dilations", dilations)}
    is_lower = size and auto_pad == "SAME_LOWER"
    padding = _same_lower(size, shape[2:], strides, dilations) if is_lower else _padding(auto_pad, pads)
    return {**options, "padding": padding, "feature_group_count": group}


def _conv(x: Array, kernel: Array, bias: Array = None, *, kernel_scale: Sequence[float] = (), **window: Any) -> Array:
    """`kernel_scale` is jdl's own attribute, which rounds the kernel to 8 bits: one scale, or one for each filter."""
    options = conv_options(kernel.shape, x.shape[1:3], **window)
    kernel = kernel.transpose(2, 3, 1, 0)
    kernel = ops.fake_quantize(kernel, np.array(kernel_scale, np.float32)) if kernel_scale else kernel
    return ops.conv2d(x, kernel, bias, **options)


def _conv_transpose(
    x: Array,
    kernel: Array,
    bias: Array = None,
    *,
    output_padding: Sequence[int] = (0, 0),
    output_shape: Sequence[int] | None = None,
    **window: Any,
) -> Array:
    options = conv_options(kernel.shape, **window)
    strides, dilations = options["strides"], options["kernel_dilation"]
    extra = np.array(output_padding)
    if output_shape is not None or options["padding"] == "SAME":
        size = np.array(x.shape[1:3])
        whole = (size - 1) * strides + (np.array(kernel.shape[2:]) - 1) * dilations + 1 + extra
        surplus = whole - (size * strides if output_shape is None else output_shape[-2:])
        options["padding"] = _halves(surplus.clip(0).tolist(), window.get("auto_pad") == "SAME_UPPER")
        extra -= surplus.clip(max=0)
    elif options["padding"] == "VALID":
        options["padding"] = 0
    grouped = kernel.reshape(options["feature_group_count"], -1, *kernel.shape[1:]).transpose(3, 4, 1, 0, 2)
    kernel = grouped.reshape(*grouped.shape[:3], -1)
    return ops.conv_transpose2d(x, kernel, bias, output_padding=extra.tolist(), **options)


def _pool(pool: Callable[..., Array]) -> Callable[..., Array]:
    def operator(
        x: Array,
        *,
        kernel_shape: Sequence[int],
        auto_pad: str = "NOTSET",
        ceil_mode: int = 0,
        count_include_pad: int = 0,
        dilations: Sequence[int] = (1, 1),
        pads: Sequence[int] = (0, 0, 0, 0),
        storage_order: int = 0,
        strides: Sequence[int] = (1, 1),
    ) -> Array:
        window = _steps("a window", kernel_shape)
        require(set(dilations) == {1}, "a dilated pool")
        padding = _same_lower(x.shape[1:3], window, strides) if auto_pad == "SAME_LOWER" else _padding(auto_pad, pads)
        options = {"count_padding": True} if count_include_pad else {}
        rounds_up = bool(ceil_mode) and not auto_pad.startswith("SAME")  # with VALID, this follows ONNX Runtime
        return pool(x, window, strides=_steps("strides", strides), padding=padding, ceil_mode=rounds_up, **options)

    return operator


def _batch_norm(
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    var: Array,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Array:
    require(spatial and not training_mode, "a batch norm in training mode, or with spatial=0")
    return ops.batch_norm(x, mean, var, scale, bias, epsilon=epsilon)


def _instance_norm(x: Array, scale: Array, bias: Array, *, epsilon: float = 1e-5) -> Array:
    y = standardized(x, range(1, x.ndim - 1), epsilon)
    return y * jnp.broadcast_to(scale, x.shape) + jnp.broadcast_to(bias, x.shape)


def _resize(
    x: Array,
    roi: Array = None,
    scales: Array = None,
    sizes: Array = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] = (0, 1, 2, 3),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    opset: int,
    runs: int,
) -> Array:
    if opset < 11:
        return _upsample(x, roi, mode=mode)
    require(x.ndim == 4, f"resizing a value with {x.ndim} axes")
    require(mode in ("nearest", "linear"), f"the mode {mode!r}")
    require(not antialias and keep_aspect_ratio_policy == "stretch", "antialias or keep_aspect_ratio_policy")
    require(coordinate_transformation_mode != "tf_crop_and_resize", "tf_crop_and_resize")
    old = np.array([len(x) // runs, x.shape[3], *x.shape[1:3]])
    new = old.copy()
    factors = None
    if scales is not None and np.size(scales):
        factors = np.ones(4, np.float32)
        factors[list(axes)] = fixed("scales", scales)
        require((factors[:2] == 1).all() and (factors < checks.MAX_VALUES).all(), f"the scales {factors.tolist()}")
        new = (old.astype(np.float32) * factors).astype(int)
    else:
        new[list(axes)] = integers("sizes", sizes)
        require((new[:2] == old[:2]).all(), "resizing the batch or the channels")
    checks.image_shape("its output", (*new[2:].tolist(), x.shape[3]))
    return ops.resize(
        x,
        new[2:].tolist(),
        method="nearest" if mode == "nearest" else "bilinear",
        rule=coordinate_transformation_mode,
        rounding=nearest_mode if mode == "nearest" else None,
        scale=None if factors is None else factors[2:].tolist(),
    )


def _upsample(x: Array, scales: Array, *, mode: str = "nearest") -> Array:
    require(mode != "nearest" or (fixed("scales", scales) >= 1).all(), "a nearest reduction before opset 11")
    options: dict[str, Any] = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor", "opset": 11}
    return _resize(x, None, scales, mode=mode, runs=1, **options)


def _depth_to_space(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    if {"DCR": False, "CRD": True}[mode]:
        x = x.reshape(*x.shape[:3], -1, blocksize**2).swapaxes(3, 4).reshape(x.shape)
    return ops.depth_to_space(x, blocksize)


def _space_to_depth(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    y = ops.space_to_depth(x, blocksize)
    if {"DCR": False, "CRD": True}[mode]:
        return y.reshape(*y.shape[:3], blocksize**2, -1).swapaxes(3, 4).reshape(y.shape)
    return y


def _grid_sample(
    x: Array, grid: Array, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Array:
    require(x.ndim == 4, f"sampling a value with {x.ndim} axes")
    mode = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)  # Opset 20 renamed them.
    return ops.grid_sample(x, grid, mode=mode, padding_mode=padding_mode, align_corners=bool(align_corners))


def _normalize(x: Array, scale: Array, *, across_spatial: int, epsilon: float) -> Array:
    return ops.l2_normalize(x, scale, across_spatial=bool(across_spatial), epsilon=epsilon)


def _prior_box(
    map_shape: Array, image_shape: Array, *, variances: Sequence[float], offset: float, clip: int, **options: Any
) -> Array:
    """Returns Caffe's [1, 2, 4 * K]: the priors' corners, and then their variances."""
    size = integers("shape", map_shape)[2:]
    priors_per_cell = len(options["min_sizes"]) * (2 + 2 * len(options["aspect_ratios"]))
    check_size([math.prod(size), priors_per_cell, 8])
    maps = [ssd.PriorMap(size, **options)]
    priors = ssd.prior_boxes(
        integers("shape", image_shape)[2:], maps, offset=offset, clip="corners" if clip else "none"
    )
    return np.stack([priors, np.broadcast_to(np.array(variances, np.float32), priors.shape)]).reshape(1, 2, -1)


CHANNELS_LAST: dict[str, Callable[..., Any]] = {
    "AveragePool": _pool(ops.avg_pool),
    "BatchNormalization": _batch_norm,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "DepthToSpace": _depth_to_space,
    "GlobalAveragePool": lambda x: x.mean(tuple(range(1, x.ndim - 1)), keepdims=True),
    "GlobalMaxPool": lambda x: x.max(tuple(range(1, x.ndim - 1)), keepdims=True),
    "GridSample": _grid_sample,
    "InstanceNormalization": _instance_norm,
    "MaxPool": _pool(ops.max_pool),
    "Normalize": _normalize,
    "Resize": _resize,
    "SpaceToDepth": _space_to_depth,
    "Upsample": _upsample,
}
OF_CAFFE: dict[str, Callable[..., Any]] = {"PriorBox": _prior_box}
