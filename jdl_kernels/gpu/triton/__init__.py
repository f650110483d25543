"""Pallas kernels for Ampere and later, through Triton. They implement `jdl_kernels.families.Kernels`.

jax 0.12.2 has removed that lowering. Nothing outside this folder imports it, so the folder can be deleted whole.
"""

from collections.abc import Sequence

import jax

from jdl_kernels.defaults import pack, unconfirmed_tilings, unpack
from jdl_kernels.gpu.triton import convolution, reorg
from jdl_kernels.gpu.triton.tiling import Tiles, tilings
from jdl_kernels.layers import Convolution, PallasLayer, Reorg, Target, gpu_limits

__all__ = ["pack", "run", "tilings", "unconfirmed_tilings", "unpack", "why_unsupported"]

_MAX_PROGRAMS = 65535  # along the second and third axes of a grid


def why_unsupported(layer: PallasLayer, target: Target) -> str | None:
    if target.capability < (8, 0):
        return "the Triton kernels need a GPU of compute capability 8.0 or later, not {}.{}".format(*target.capability)
    if reason := gpu_limits(layer):
        return reason
    if isinstance(layer, Convolution) and layer.kernel[3] > _MAX_PROGRAMS:
        return f"the Triton kernels take at most {_MAX_PROGRAMS} filters"
    return None


def run(layer: PallasLayer, target: Target, *operands: jax.Array, tiles: Sequence[int] | None = None) -> jax.Array:
    chosen = tilings(layer, target)[0] if tiles is None else Tiles(*tiles)
    if isinstance(layer, Reorg):
        return reorg.reorg(layer, *operands, tiles=chosen, interpret=target.interpreted)
    return convolution.convolve(layer, operands, chosen, target.interpreted)
