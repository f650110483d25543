"""Pallas kernels for Hopper and Blackwell, through Mosaic GPU. They implement `jdl_kernels.families.Kernels`."""

import functools
from collections.abc import Sequence

import jax

from jdl_kernels.gpu.mosaic import convolution, interpreter, reorg
from jdl_kernels.gpu.mosaic.tiling import Tiles, tilings, unconfirmed_tilings
from jdl_kernels.gpu.mosaic.weights import pack, unpack
from jdl_kernels.layers import BLACKWELL, HOPPER, Convolution, PallasLayer, Reorg, Target, gpu_limits

__all__ = ["pack", "run", "tilings", "unconfirmed_tilings", "unpack", "why_unsupported"]


def why_unsupported(layer: PallasLayer, target: Target) -> str | None:
    if target.capability not in (HOPPER, BLACKWELL):
        return "the Mosaic GPU kernels need a GPU of compute capability 9.0 or 10.0, not {}.{}".format(
            *target.capability
        )
    if jax.__version_info__ < (0, 11, 2):
        return f"the Mosaic GPU kernels need jax 0.11.2 or later, not {jax.__version__}"
    if isinstance(layer, Convolution) and layer.dtype == "float32" and not layer.depthwise:
        if target.capability == BLACKWELL:
            return "Mosaic GPU has no float32 matrix product on Blackwell"
        if layer.exact and not target.interpreted:
            return "the Mosaic GPU convolution multiplies float32 as TF32, and the precision is above the default"
    return gpu_limits(layer)


def run(layer: PallasLayer, target: Target, *operands: jax.Array, tiles: Sequence[int] | None = None) -> jax.Array:
    chosen = tilings(layer, target)[0] if tiles is None else Tiles._make(tiles)
    if not target.interpreted:
        return _run(layer, target, chosen, *operands)
    # The interpreter wraps a negative start around, where a GPU is meant to read zeros.
    kernel = functools.partial(_compiled, layer, target, chosen._replace(negative_starts=False))
    return interpreter.interpret(kernel, jax.ShapeDtypeStruct(layer.output, layer.dtype), *operands)


def _run(layer: PallasLayer, target: Target, tiles: Tiles, *operands: jax.Array) -> jax.Array:
    if isinstance(layer, Reorg):
        return reorg.reorg(layer, operands[0], tiles, target.interpreted)
    return convolution.convolve(layer, operands, tiles, target)


# The interpreter's time goes into Python, so its programs are not worth optimising.
_compiled = jax.jit(_run, static_argnums=(0, 1, 2), compiler_options={"xla_backend_optimization_level": 0})
