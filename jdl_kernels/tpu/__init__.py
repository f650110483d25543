"""Pallas kernels for TPUs, through Mosaic. They implement `jdl_kernels.families.Kernels`."""

from collections.abc import Sequence

import jax

from jdl_kernels.defaults import pack, unconfirmed_tilings, unpack
from jdl_kernels.layers import PallasLayer, Reorg, Target, common_limits
from jdl_kernels.tpu import convolution, reorg
from jdl_kernels.tpu.tiling import VMEM_BYTES, Tiles, tilings

__all__ = ["pack", "run", "tilings", "unconfirmed_tilings", "unpack", "why_unsupported"]

_FLOATS = ("float32", "bfloat16")
_MAX_TAPS = 121  # each is unrolled


def why_unsupported(layer: PallasLayer, target: Target) -> str | None:
    if reason := common_limits(layer):
        return reason
    dtypes = (*_FLOATS, "int32") if isinstance(layer, Reorg) else _FLOATS
    if layer.dtype not in dtypes:
        return f"the TPU kernel takes {', '.join(dtypes)}, not {layer.dtype}"
    if not isinstance(layer, Reorg) and layer.kernel[0] * layer.kernel[1] > _MAX_TAPS:
        return f"the TPU kernels take windows of at most {_MAX_TAPS} taps"
    if not tilings(layer, target):
        return f"the TPU kernels work on whole rows, and one of these needs over {VMEM_BYTES >> 20} MiB of VMEM"
    return None


def run(layer: PallasLayer, target: Target, *operands: jax.Array, tiles: Sequence[int] | None = None) -> jax.Array:
    chosen = tilings(layer, target)[0] if tiles is None else Tiles(*tiles)
    if isinstance(layer, Reorg):
        return reorg.reorg(layer, *operands, rows=chosen.rows, interpret=target.interpreted)
    return convolution.convolve(layer, operands, chosen, target.interpreted)
