"""YOLO11, and YOLO26, which has nearly the same backbone and neck."""

import functools
from collections.abc import Callable, Sequence

import jax
from flax import nnx

from jdl import nn
from jdl._modules.building import BlockOptions, statistics_are_fixed
from jdl.yolo._network import Backbone, HeadFactory, NumberedYolo, repeats


class _Yolo11Parts:
    """Makes the blocks of one scale."""

    def __init__(self, scale: str, features: Sequence[int], depth: float, options: BlockOptions) -> None:
        self.options = options
        self.c3k2 = functools.partial(nn.C2f, depth=repeats(2, depth), **options)
        self.features = features
        self.attention = functools.partial(nn.AttentionBlock, **options)
        self.light = self.bottleneck if scale in ("n", "s") else self.c3k

    def bottleneck(self, features: int) -> nnx.Module:
        return nn.Bottleneck(features, hidden_features=features // 2, **self.options)

    def c3k(self, features: int) -> nnx.Module:
        return nn.C3(
            features, features, depth=2, block=functools.partial(nn.Bottleneck, **self.options), **self.options
        )

    def backbone(self, pooling: str | None, shortcut: bool) -> Backbone:
        c64, c128, c256, c512, c1024 = self.features
        down = functools.partial(nn.ConvBlock, kernel_size=3, strides=2, **self.options)
        layers = [
            down(3, c64),
            down(c64, c128),
            self.c3k2(c128, c256, block=self.light, hidden_features=c256 // 4),
            down(c256, c256),
            self.c3k2(c256, c512, block=self.light, hidden_features=c512 // 4),
            down(c512, c512),
            self.c3k2(c512, c512, block=self.c3k),
            down(c512, c1024),
            self.c3k2(c1024, c1024, block=self.c3k),
            nn.SPPF(c1024, c1024, reduce_activation=pooling, shortcut=shortcut, **self.options),
            self.c3k2(c1024, c1024, block=self.attention, dense=False),
        ]
        return Backbone(layers, taps=(4, 6))

    def neck(self, inner: Callable[[int], nnx.Module], last: Callable[[int, int], nn.C2f]) -> nn.PAN:
        _, _, c256, c512, c1024 = self.features
        block = functools.partial(self.c3k2, block=inner)
        return nn.PAN([c512, c512, c1024], [c256, c512, c1024], block=block, last_block=last, **self.options)


class YOLO11(NumberedYolo):
    """YOLO11: YOLOv8 with C3k2 blocks, attention on the coarsest map, and separable class branches.

    It takes RGB from 0 to 1, at any size. It has no paper; this follows its exported graphs.

    Args:
        num_classes, scale, task, keypoints, sigmas, input_size: as in `YOLOv8`.
        features, depth, class_features, task_features, sppf_activation, norm, rngs: likewise.

    Attributes:
        backbone, neck, head: its three parts.
        detector_spec: how `jdl.detect` and `jdl.train` use it.

    Example:
        >>> x = jnp.ones((1, 32, 64, 3))
        >>> outputs = jax.eval_shape(lambda: jdl.yolo.YOLO11(2, task="segment", rngs=nnx.Rngs(0))(x))
        >>> [each.shape for each in outputs]
        [(1, 42, 64), (1, 42, 2), (1, 42, 32), (1, 8, 16, 32)]
    """

    def _build(
        self, features: Sequence[int], depth: float, pooling: str | None, head: HeadFactory, options: BlockOptions
    ) -> None:
        parts = _Yolo11Parts(self.scale, features, depth, options)
        self.backbone = parts.backbone(pooling, shortcut=False)
        self.neck = parts.neck(parts.light, functools.partial(parts.c3k2, block=parts.c3k))
        self.head = head(features[2:], separable_classes=True)


class YOLO26(NumberedYolo):
    """YOLO26: YOLO11 with a head that predicts distances directly, and each object once, so that it needs no NMS.

    It takes RGB from 0 to 1, at any size, and returns the arrays of its one-to-one head. In training mode
    those of its one-to-many head follow, and only that head's gradient reaches the neck (Wang et al., 2024,
    arXiv:2405.14458). `train()` and `eval()` choose between the two; for `nnx.view` the flag is `deterministic`.
    Both heads share one set of prototypes. Masks and keypoints train with YOLOv8's losses.

    Args:
        num_classes, scale, task, keypoints, sigmas, input_size: as in `YOLOv8`.
        features, depth, class_features, task_features, norm, rngs: likewise.
        sppf_activation: likewise, but "linear" by default.

    Attributes:
        backbone, neck, head, one_to_many_head: its parts.
        detector_spec: how `jdl.detect` and `jdl.train` use it.

    Example:
        >>> x = jnp.ones((1, 32, 64, 3))
        >>> outputs = jax.eval_shape(lambda: jdl.yolo.YOLO26(2, rngs=nnx.Rngs(0))(x))  # in training mode
        >>> [each.shape for each in outputs]
        [(1, 42, 4), (1, 42, 2), (1, 42, 4), (1, 42, 2)]
    """

    one_to_one = True

    def _build(
        self, features: Sequence[int], depth: float, pooling: str | None, head: HeadFactory, options: BlockOptions
    ) -> None:
        parts = _Yolo11Parts(self.scale, features, depth, options)
        self.backbone = parts.backbone(pooling or "linear", shortcut=True)
        last = functools.partial(
            parts.c3k2, depth=1, block=lambda each: [parts.bottleneck(each), parts.attention(each)]
        )
        self.neck = parts.neck(parts.c3k, last)
        self.head = head(features[2:], bins=1, separable_classes=True, prototypes=None)
        self.one_to_many_head = head(features[2:], bins=1, separable_classes=True, prototypes="all")
        self.deterministic = False  # `eval()` sets this

    def __call__(self, x: jax.Array) -> tuple[jax.Array, ...]:
        maps = self.neck(self.backbone(x))
        if not (self.deterministic or statistics_are_fixed()):
            many = self.one_to_many_head(maps)
            return *self.head(jax.lax.stop_gradient(maps)), *jax.lax.stop_gradient(many[3:]), *many
        masks = self.one_to_many_head.task_head
        if isinstance(masks, nn.MaskHead) and masks.prototypes is not None:
            return *self.head(maps), masks.prototypes(maps)
        return self.head(maps)

    def set_view(self, deterministic: bool | None = None) -> None:
        """Lets `nnx.view` choose the mode."""
        if deterministic is not None:
            self.deterministic = deterministic
