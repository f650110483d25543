"""Flax NNX modules over `jdl.ops`. Any function or module is a layer: there is nothing to subclass.

Every module takes `rngs`, since `nnx.bridge.to_linen` passes it. Those that draw no weights ignore it.
"""

from jdl.nn._blocks import CSP, SPP, Passthrough, Residual
from jdl.nn._convolution import ConvBlock
from jdl.nn._memory import LowMemory
from jdl.nn._merge import Concat, MergeSum
from jdl.nn._normalization import BatchNorm, L2Normalize
from jdl.nn._sampling import ConvTranspose, DeformConv, Resize
from jdl.nn._stateless import AvgPool, Crop, MaxPool, Reorg, Upsample

__all__ = [
    "CSP",
    "SPP",
    "AvgPool",
    "BatchNorm",
    "Concat",
    "ConvBlock",
    "ConvTranspose",
    "Crop",
    "DeformConv",
    "L2Normalize",
    "LowMemory",
    "MaxPool",
    "MergeSum",
    "Passthrough",
    "Reorg",
    "Residual",
    "Resize",
    "Upsample",
]
