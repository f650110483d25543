"""Flax NNX modules over `jdl.ops`. Any function or module is a layer: there is nothing to subclass.

Every module takes `rngs`, since `nnx.bridge.to_linen` passes it. Those that draw no weights ignore it.
"""

from jdl.nn._attention import AttentionBlock
from jdl.nn._blocks import CSP, SPP, Passthrough, Residual
from jdl.nn._convolution import ConvBlock
from jdl.nn._detr import DeformableAttention, QuerySelection
from jdl.nn._head import DecoupledHead
from jdl.nn._memory import LowMemory
from jdl.nn._merge import Concat, MergeSum
from jdl.nn._mobile import InvertedResidual, SeparableConv, SqueezeExcite
from jdl.nn._necks import FPN, PAN
from jdl.nn._normalization import BatchNorm, FrozenBatchNorm, L2Normalize
from jdl.nn._reparameterised import RepConv
from jdl.nn._resnet import ResNet
from jdl.nn._sampling import ConvTranspose, DeformConv, Resize
from jdl.nn._stages import C3, SPPF, Bottleneck, C2f, Focus
from jdl.nn._stateless import AvgPool, Crop, MaxPool, Reorg, Upsample
from jdl.nn._task_heads import AngleHead, KeypointHead, MaskHead, Prototypes

__all__ = [
    "C3",
    "CSP",
    "FPN",
    "PAN",
    "SPP",
    "SPPF",
    "AngleHead",
    "AttentionBlock",
    "AvgPool",
    "BatchNorm",
    "Bottleneck",
    "C2f",
    "Concat",
    "ConvBlock",
    "ConvTranspose",
    "Crop",
    "DecoupledHead",
    "DeformConv",
    "DeformableAttention",
    "Focus",
    "FrozenBatchNorm",
    "InvertedResidual",
    "KeypointHead",
    "L2Normalize",
    "LowMemory",
    "MaskHead",
    "MaxPool",
    "MergeSum",
    "Passthrough",
    "Prototypes",
    "QuerySelection",
    "Reorg",
    "RepConv",
    "ResNet",
    "Residual",
    "Resize",
    "SeparableConv",
    "SqueezeExcite",
    "Upsample",
]
