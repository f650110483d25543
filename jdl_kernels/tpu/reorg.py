"""Reorg as copies of whole slices. Mosaic cannot gather, so XLA transposes on either side of YOLOv2's layout."""

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jdl_kernels.arithmetic import Ref
from jdl_kernels.geometry import Shape
from jdl_kernels.layers import Reorg


def reorg(layer: Reorg, x: jax.Array, *, rows: int, interpret: bool) -> jax.Array:
    if layer.layout == "reorg3d":
        return _move_blocks(layer, x, rows, interpret)
    # YOLOv2's layout is reorg3d on the NCHW buffer, read in other shapes.
    n, h, w, c = layer.output if layer.inverse else layer.x
    s = layer.stride
    inner = layer._replace(x=(n, h, w, c) if layer.inverse else (n, h * s, w * s, c // s**2))
    return _reread(_move_blocks(inner, _reread(x, inner.x), rows, interpret), layer.output)


def _reread(x: jax.Array, shape: Shape) -> jax.Array:
    """The NHWC array of that shape which has the same NCHW buffer as x."""
    n, h, w, c = shape
    return x.transpose(0, 3, 1, 2).reshape(n, c, h, w).transpose(0, 2, 3, 1)


def _move_blocks(layer: Reorg, x: jax.Array, rows: int, interpret: bool) -> jax.Array:
    n, h, w, c = layer.x if layer.inverse else layer.output
    s = layer.stride
    run = c // s  # the elements that are neighbours on both sides
    spread = (n * h, s, w, run)
    packed = (n * h, w, c)
    source, target = (packed, spread) if layer.inverse else (spread, packed)

    def kernel(block: Ref, output: Ref) -> None:
        for line in range(s):
            if layer.inverse:
                output[:, line] = block[:, :, line * run : (line + 1) * run]
            else:
                output[:, :, line * run : (line + 1) * run] = block[:, line]

    def by_rows(shape: Shape) -> pl.BlockSpec:
        return pl.BlockSpec((rows, *shape[1:]), lambda index: (index, *[0] * (len(shape) - 1)))

    return pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct(target, x.dtype, manual_axis_type=jax.typeof(x).manual_axis_type),
        grid=(pl.cdiv(n * h, rows),),
        in_specs=[by_rows(source)],
        out_specs=by_rows(target),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel",)),
        interpret=interpret,
        name="jdl_reorg",
    )(x.reshape(source)).reshape(layer.output)
