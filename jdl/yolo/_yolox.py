"""YOLOX."""

import functools
from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx

from jdl import nn
from jdl._backend.dtypes import widen
from jdl._backend.windows import Size
from jdl._base import checks
from jdl._base.errors import JdlError
from jdl._modules.building import Norm
from jdl._modules.trainable import Refit, refit_head
from jdl._tasks.anchor_free import YOLOX_PIXELS, from_yolox
from jdl.yolo._network import SCALES, Backbone, YoloModel, conv_options, input_shape, repeats
from jdl.yolo._spec import detector_spec


class YOLOX(YoloModel):
    """YOLOX (Ge et al., 2021, arXiv:2107.08430): `Focus`, `C3` blocks, a `PAN` neck and a head with an objectness.

    It takes BGR from 0 to 255, at any even size. It returns what the other anchor-free networks do: distances to the
    sides in strides, and logits of the objectness times each class's score. It therefore trains with the task-aligned
    loss, and not with the paper's SimOTA.

    Args:
        num_classes: the number of classes.
        scale: "nano", "tiny", "s", "m", "l" or "x". Nano has separable convolutions.
        input_size: the size at which it detects and trains; by default 416 for nano and tiny, and 640 for the others.
        class_features: the channels of the head's class branches, if they are not the usual ones.
        norm: makes each norm, as in `jdl.nn.ConvBlock`.
        rngs: the source of the initial weights.

    Attributes:
        backbone, neck, stems, head: its parts. There is a 1x1 stem before the head for each map.
        detector_spec: how `jdl.detect` and `jdl.train` use it.

    Example:
        >>> model = nnx.eval_shape(lambda: jdl.yolo.YOLOX(80, rngs=nnx.Rngs(0)))
        >>> round(sum(leaf.size for leaf in jax.tree.leaves(nnx.state(model, nnx.Param))) / 1e6, 2)
        0.91
    """

    def __init__(
        self,
        num_classes: int,
        *,
        scale: Literal["nano", "tiny", "s", "m", "l", "x"] = "nano",
        input_size: Size | None = None,
        class_features: int | None = None,
        norm: Norm = nn.BatchNorm,
        rngs: nnx.Rngs,
    ) -> None:
        checks.choice("YOLOX", "scale", scale, SCALES["YOLOX"])
        features = SCALES["YOLOX"][scale].features
        depth = repeats(3, SCALES["YOLOX"][scale].depth)
        separable = scale == "nano"
        options = conv_options(norm, rngs)

        def c3(before: int, after: int, depth: int = depth, shortcut: bool = False) -> nn.C3:
            block = functools.partial(
                nn.Bottleneck, kernel_sizes=(1, 3), shortcut=shortcut, separable=separable, **options
            )
            return nn.C3(before, after, depth=depth, block=block, **options)

        down = functools.partial(nn.SeparableConv if separable else nn.ConvBlock, kernel_size=3, strides=2, **options)
        layers: list[nnx.Module] = [nn.Focus(3, features[0], **options)]
        for before, after, times in zip(features, features[1:], (1, 3, 3), strict=False):
            layers += [down(before, after), c3(after, after, times * depth, shortcut=True)]
        last = features[-1]
        self.backbone = Backbone(
            [*layers, down(features[-2], last), nn.SPPF(last, last, **options), c3(last, last)], taps=(4, 6)
        )
        self.neck = nn.PAN(features[2:], block=c3, lateral=True, separable=separable, **options)

        hidden = features[2]
        self.stems = nnx.List(nn.ConvBlock(each, hidden, 1, **options) for each in features[2:])
        self.head = nn.DecoupledHead(
            [hidden] * 3,
            num_classes,
            bins=1,
            box_features=hidden,
            class_features=class_features or hidden,
            separable_boxes=separable,
            separable_classes=separable,
            extra_outputs=1,
            **options,
        )
        self.scale = scale
        shape = input_shape("YOLOX", input_size or (416 if scale in ("nano", "tiny") else 640))
        self.detector_spec = detector_spec(shape, best_class=True, **YOLOX_PIXELS)

    def raw(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the original's logits: [N, K, 5] of x, y, log width, log height and objectness, and the classes'."""
        maps = self.neck(self.backbone(x))
        codes, classes, objectness = self.head([stem(each) for stem, each in zip(self.stems, maps, strict=True)])
        return jnp.concatenate([codes, objectness], -1), classes

    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        boxes, classes = map(widen, self.raw(x))
        return from_yolox(boxes[..., :4], classes, boxes[..., 4:])


@refit_head.register
def _only_boxes(model: YOLOX, refit: Refit) -> None:
    if refit.task != "detect":
        raise JdlError(f"train: YOLOX finds only boxes; for the task {refit.task!r}, use YOLOv8, YOLO11 or YOLO26")
