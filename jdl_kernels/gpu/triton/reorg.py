"""Reorg as one gather: each output element works out where it comes from."""

import math

import jax
import numpy as np
from jax.experimental import pallas as pl

from jdl_kernels.arithmetic import split
from jdl_kernels.geometry import Shape
from jdl_kernels.gpu.triton.launch import Buffer, launch, span
from jdl_kernels.gpu.triton.tiling import Tiles
from jdl_kernels.layers import Reorg


def reorg(layer: Reorg, x: jax.Array, *, tiles: Tiles, interpret: bool) -> jax.Array:
    def reorg(output: Buffer, source: Buffer) -> None:
        index = target = span(pl.program_id(0), tiles.rows)
        for shape, order in reversed(_transposes(layer)):
            index = _before_transpose(index, shape, order)
        output.store(target, source.load(index, target < x.size), target < x.size)

    return launch(reorg, [x], layer.output, (pl.cdiv(x.size, tiles.rows),), tiles, interpret)


def _transposes(layer: Reorg) -> list[tuple[Shape, Shape]]:
    """The layer as steps that each view the buffer in a shape and put its axes in an order."""
    n, h, w, c = layer.output if layer.inverse else layer.x
    s = layer.stride
    steps: list[tuple[Shape, Shape]]
    if layer.layout == "reorg3d":  # runs of s * c elements stay together, so the loads are wide
        steps = [((n * h // s, s, w // s, s * c), (0, 2, 1, 3))]
    else:
        steps = [
            ((n, h * w, c), (0, 2, 1)),
            ((n, c // s**2 * h, s, w, s), (0, 2, 4, 1, 3)),
            ((n, c * s**2, h * w // s**2), (0, 2, 1)),
        ]
    if not layer.inverse:
        return steps
    return [(tuple(shape[axis] for axis in order), tuple(np.argsort(order).tolist())) for shape, order in steps[::-1]]


def _before_transpose(index: jax.Array, shape: Shape, order: Shape) -> jax.Array:
    """Maps flat indices of `array.reshape(shape).transpose(order)` to those of the array. Axis 0 stays first."""
    offsets = []
    for axis in reversed(order[1:]):
        index, position = split(index, shape[axis])
        offsets.append(position if axis == len(shape) - 1 else position * math.prod(shape[axis + 1 :]))
    return sum(offsets, index * math.prod(shape[1:]))
