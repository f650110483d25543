"""YOLOv8."""

import functools
from collections.abc import Sequence

from flax import nnx

from jdl import nn
from jdl._modules.building import BlockOptions
from jdl.yolo._network import SCALES, Backbone, HeadFactory, NumberedYolo, repeats


class YOLOv8(NumberedYolo):
    """YOLOv8: a backbone of `C2f` blocks, a `PAN` neck, and a `DecoupledHead` with 16 bins.

    It takes RGB from 0 to 1, at any size. It has no paper; this follows its exported graphs.

    Args:
        num_classes: the number of classes.
        scale: "n", "s", "m", "l" or "x".
        task: "detect", "segment", "pose" or "obb". `jdl.nn.DecoupledHead` says what it then returns.
        keypoints: for "pose", the number of points, and 3 or 2 values for each: with a confidence or without.
        sigmas: for "pose", each point's tolerance in the loss; by default COCO's for (17, 3), and else 1 / points.
            A data set that states its own replaces them.
        input_size: the size at which it detects and trains: one integer, or (height, width).
        features: the channels at strides 2 to 32, in place of the scale's. YOLOv8n has (16, 32, 64, 128, 256).
        depth: the factor of the number of inner blocks, in place of the scale's. YOLOv8n has 0.33.
        class_features: the channels of the head's class branches, if they are not the usual ones for `num_classes`.
        task_features: the same for the task's branches.
        sppf_activation: the activation of the SPPF's first convolution, "silu" or "linear"; by default "silu".
        norm: makes each norm, as in `jdl.nn.ConvBlock`.
        rngs: the source of the initial weights.

    Attributes:
        backbone, neck, head: its three parts.
        detector_spec: how `jdl.detect` and `jdl.train` use it.

    Example:
        >>> model = nnx.eval_shape(lambda: jdl.yolo.YOLOv8(80, rngs=nnx.Rngs(0)))
        >>> sum(leaf.size for leaf in jax.tree.leaves(nnx.state(model, nnx.Param)))
        3157184
    """

    scales = SCALES["YOLOv8"]
    head_number = 22

    def _build(
        self, features: Sequence[int], depth: float, pooling: str | None, head: HeadFactory, options: BlockOptions
    ) -> None:
        layers: list[nnx.Module] = [nn.ConvBlock(3, features[0], 3, strides=2, **options)]
        for before, after, count in zip(features, features[1:], (3, 6, 6, 3), strict=False):
            layers.append(nn.ConvBlock(before, after, 3, strides=2, **options))
            layers.append(nn.C2f(after, after, depth=repeats(count, depth), **options))
        layers.append(nn.SPPF(features[-1], features[-1], reduce_activation=pooling, **options))
        self.backbone = Backbone(layers, taps=(4, 6))
        block = functools.partial(nn.C2f, depth=repeats(3, depth), shortcut=False, **options)
        self.neck = nn.PAN(features[2:], block=block, **options)
        self.head = head(features[2:])
