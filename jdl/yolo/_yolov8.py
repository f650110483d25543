"""YOLOv8."""

import functools
from typing import Literal

from flax import nnx

from jdl import nn
from jdl._backend.windows import Size
from jdl._base import checks
from jdl.yolo._network import SCALES, Backbone, NumberedYolo, conv_options, input_shape
from jdl.yolo._spec import detector_spec


class YOLOv8(NumberedYolo):
    """YOLOv8: a backbone of `C2f` blocks, a `PAN` neck, and a `DecoupledHead` with 16 bins.

    It takes RGB from 0 to 1, at any size. It has no paper; this follows its exported graphs.

    Args:
        num_classes: the number of classes.
        scale: "n", "s", "m", "l" or "x".
        input_size: the size at which it detects and trains: one integer, or (height, width).
        class_features: the channels of the head's class branches, if they are not the usual ones for `num_classes`.
        rngs: the source of the initial weights.

    Attributes:
        backbone, neck, head: its three parts.
        detector_spec: how `jdl.detect` and `jdl.train` use it.

    Example:
        >>> model = nnx.eval_shape(lambda: jdl.yolo.YOLOv8(80, rngs=nnx.Rngs(0)))
        >>> sum(leaf.size for leaf in jax.tree.leaves(nnx.state(model, nnx.Param)))
        3157184
    """

    def __init__(
        self,
        num_classes: int,
        *,
        scale: Literal["n", "s", "m", "l", "x"] = "n",
        input_size: Size = 640,
        class_features: int | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        checks.choice("YOLOv8", "scale", scale, SCALES["YOLOv8"])
        features = SCALES["YOLOv8"][scale].features(64, 128, 256, 512, 1024)
        repeats = SCALES["YOLOv8"][scale].repeats
        options = conv_options(rngs)

        layers: list[nnx.Module] = [nn.ConvBlock(3, features[0], 3, strides=2, **options)]
        for before, after, depth in zip(features, features[1:], (3, 6, 6, 3), strict=False):
            layers.append(nn.ConvBlock(before, after, 3, strides=2, **options))
            layers.append(nn.C2f(after, after, depth=repeats(depth), **options))
        self.backbone = Backbone([*layers, nn.SPPF(features[-1], features[-1], **options)], taps=(4, 6))

        block = functools.partial(nn.C2f, depth=repeats(3), shortcut=False, **options)
        self.neck = nn.PAN(features[2:], block=block, **options)
        self.head = nn.DecoupledHead(features[2:], num_classes, class_features=class_features, **options)
        self.scale = scale
        self.detector_spec = detector_spec(input_shape("YOLOv8", input_size))
