"""The parts of `jdl_kernels.families.Kernels` for a family that has no use for them."""

import jax

from jdl_kernels.layers import Convolution, PallasLayer, Target


def pack(layer: Convolution, kernel: jax.Array, bias: jax.Array) -> tuple[jax.Array, jax.Array]:
    return kernel, bias


unpack = pack


def unconfirmed_tilings(layer: PallasLayer, target: Target) -> list[tuple[int, ...]]:
    return []
