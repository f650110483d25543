"""YOLO11, and YOLO26, which has nearly the same backbone and neck."""

import functools
from typing import Any, Literal

import jax
from flax import nnx

from jdl import nn
from jdl._backend.windows import Size
from jdl._base import checks
from jdl._modules.linen import statistics_are_fixed
from jdl.yolo._network import SCALES, Backbone, NumberedYolo, conv_options, input_shape
from jdl.yolo._spec import detector_spec


class _Yolo11Parts:
    """Makes the blocks of one scale."""

    def __init__(self, op: str, scale: str, rngs: nnx.Rngs) -> None:
        checks.choice(op, "scale", scale, SCALES["YOLO11"])
        self.options = conv_options(rngs)
        self.depth = SCALES["YOLO11"][scale].repeats(2)
        self.features = SCALES["YOLO11"][scale].features
        self.attention = functools.partial(nn.AttentionBlock, **self.options)
        self.light = self.bottleneck if scale in ("n", "s") else self.c3k

    def bottleneck(self, features: int) -> nnx.Module:
        return nn.Bottleneck(features, hidden_features=features // 2, **self.options)

    def c3k(self, features: int) -> nnx.Module:
        return nn.C3(
            features, features, depth=2, block=functools.partial(nn.Bottleneck, **self.options), **self.options
        )

    def c3k2(self, **options: Any) -> functools.partial[nn.C2f]:
        options.setdefault("depth", self.depth)
        return functools.partial(nn.C2f, **options, **self.options)

    def backbone(self, **pooling: Any) -> Backbone:
        c64, c128, c256, c512, c1024 = self.features(64, 128, 256, 512, 1024)
        down = functools.partial(nn.ConvBlock, kernel_size=3, strides=2, **self.options)
        layers = [
            down(3, c64),
            down(c64, c128),
            self.c3k2(block=self.light, hidden_features=c256 // 4)(c128, c256),
            down(c256, c256),
            self.c3k2(block=self.light, hidden_features=c512 // 4)(c256, c512),
            down(c512, c512),
            self.c3k2(block=self.c3k)(c512, c512),
            down(c512, c1024),
            self.c3k2(block=self.c3k)(c1024, c1024),
            nn.SPPF(c1024, c1024, **pooling, **self.options),
            self.c3k2(block=self.attention, dense=False)(c1024, c1024),
        ]
        return Backbone(layers, taps=(4, 6))

    def neck(self, **blocks: Any) -> nn.PAN:
        return nn.PAN(self.features(512, 512, 1024), self.features(256, 512, 1024), **blocks, **self.options)

    def head(self, num_classes: int, **options: Any) -> nn.DecoupledHead:
        return nn.DecoupledHead(
            self.features(256, 512, 1024), num_classes, separable_classes=True, **options, **self.options
        )


class YOLO11(NumberedYolo):
    """YOLO11: YOLOv8 with C3k2 blocks, attention on the coarsest map, and separable class branches.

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
        >>> model = nnx.eval_shape(lambda: jdl.yolo.YOLO11(80, input_size=(64, 96), rngs=nnx.Rngs(0)))
        >>> model.detector_spec.input_shape
        (64, 96, 3)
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
        parts = _Yolo11Parts("YOLO11", scale, rngs)
        self.backbone = parts.backbone()
        self.neck = parts.neck(block=parts.c3k2(block=parts.light), last_block=parts.c3k2(block=parts.c3k))
        self.head = parts.head(num_classes, class_features=class_features)
        self.scale = scale
        self.detector_spec = detector_spec(input_shape("YOLO11", input_size))


class YOLO26(NumberedYolo):
    """YOLO26: YOLO11 with a head that predicts distances directly, and each object once, so that it needs no NMS.

    It takes RGB from 0 to 1, at any size, and returns the box and class logits of its one-to-one head. In training mode
    those of its one-to-many head follow, and only that head's gradient reaches the neck (Wang et al., 2024,
    arXiv:2405.14458). `train()` and `eval()` choose between the two; for `nnx.view` the flag is `deterministic`.

    Args:
        num_classes: the number of classes.
        scale: "n", "s", "m", "l" or "x".
        input_size: the size at which it detects and trains: one integer, or (height, width).
        class_features: the channels of the heads' class branches, if they are not the usual ones for `num_classes`.
        rngs: the source of the initial weights.

    Attributes:
        backbone, neck, head, one_to_many_head: its parts.
        detector_spec: how `jdl.detect` and `jdl.train` use it.

    Example:
        >>> nnx.eval_shape(lambda: jdl.yolo.YOLO26(80, rngs=nnx.Rngs(0))).detector_spec.nms
        False
    """

    one_to_one = True

    def __init__(
        self,
        num_classes: int,
        *,
        scale: Literal["n", "s", "m", "l", "x"] = "n",
        input_size: Size = 640,
        class_features: int | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        parts = _Yolo11Parts("YOLO26", scale, rngs)
        self.backbone = parts.backbone(shortcut=True, reduce_activation="linear")
        last = parts.c3k2(depth=1, block=lambda features: [parts.bottleneck(features), parts.attention(features)])
        self.neck = parts.neck(block=parts.c3k2(block=parts.c3k), last_block=last)
        self.head = parts.head(num_classes, bins=1, class_features=class_features)
        self.one_to_many_head = parts.head(num_classes, bins=1, class_features=class_features)
        self.scale = scale
        self.detector_spec = detector_spec(input_shape("YOLO26", input_size), nms=False)
        self.deterministic = False  # `eval()` sets this

    def __call__(self, x: jax.Array) -> tuple[jax.Array, ...]:
        maps = self.neck(self.backbone(x))
        if self.deterministic or statistics_are_fixed():
            return self.head(maps)
        return *self.head(jax.lax.stop_gradient(maps)), *self.one_to_many_head(maps)

    def set_view(self, deterministic: bool | None = None) -> None:
        """Lets `nnx.view` choose the mode."""
        if deterministic is not None:
            self.deterministic = deterministic
