"""What the anchor-free YOLOs share."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal, NamedTuple

import jax
from flax import nnx

from jdl import nn
from jdl._backend.windows import Size
from jdl._base import checks
from jdl._base.detector import DetectorSpec
from jdl._base.errors import JdlError
from jdl._modules.building import BlockOptions, Norm
from jdl._modules.model import Model
from jdl._modules.tensors import architecture_of, described
from jdl._tasks.anchor_free import COCO_KEYPOINTS, STRIDES, AnchorFree, AnchorFreeDecoder
from jdl.yolo._spec import detector_spec

HeadFactory = Callable[..., nn.DecoupledHead]


class Scale(NamedTuple):
    depth: float
    width: float
    max_features: int = 1024

    @property
    def features(self) -> tuple[int, ...]:
        """The channels at strides 2 to 32."""
        return tuple(8 * math.ceil(min(64 << level, self.max_features) * self.width / 8) for level in range(5))


def repeats(count: int, depth: float) -> int:
    return max(round(count * depth), 1)


# The scales of each family. YOLO26 has those of YOLO11.
SCALES = {
    "YOLOX": {"nano": Scale(0.33, 0.25), "tiny": Scale(0.33, 0.375), "s": Scale(0.33, 0.5), "m": Scale(0.67, 0.75),
              "l": Scale(1, 1), "x": Scale(1.33, 1.25)},
    "YOLOv8": {"n": Scale(0.33, 0.25), "s": Scale(0.33, 0.5), "m": Scale(0.67, 0.75, 768), "l": Scale(1, 1, 512),
               "x": Scale(1, 1.25, 512)},
    "YOLO11": {"n": Scale(0.5, 0.25), "s": Scale(0.5, 0.5), "m": Scale(0.5, 1, 512), "l": Scale(1, 1, 512),
               "x": Scale(1, 1.5, 512)},
}  # fmt: skip


def conv_options(norm: Norm, rngs: nnx.Rngs) -> BlockOptions:
    """jdl's batch norms get the originals' settings, on which their weights depend, unless they state their own."""
    if isinstance(norm, functools.partial) and norm.func in (nn.BatchNorm, nn.FrozenBatchNorm):
        usual: dict[str, Any] = {"epsilon": 1e-3} | ({"momentum": 0.97} if norm.func is nn.BatchNorm else {})
        norm = functools.partial(norm.func, *norm.args, **usual | norm.keywords)
    options: BlockOptions = {"activation": "silu", "norm": norm, "rngs": rngs}
    return options | {"epsilon": 1e-3, "momentum": 0.97} if norm in (nn.BatchNorm, nn.FrozenBatchNorm) else options


def input_shape(op: str, size: Size) -> tuple[int, ...]:
    return *checks.per_axis(op, "input_size", size, 2), 3


class Backbone(nnx.Module):
    """Runs its layers in turn. It returns the results of those at `taps`, and that of the last."""

    def __init__(self, layers: Sequence[nnx.Module], taps: tuple[int, ...]) -> None:
        self.layers = nnx.List(layers)
        self.taps = taps

    def __call__(self, x: jax.Array) -> list[jax.Array]:
        results = [x := layer(x) for layer in self.layers]
        return [results[index] for index in (*self.taps, -1)]


class YoloModel(Model):
    backbone: Backbone
    neck: nn.PAN
    head: nn.DecoupledHead
    scale: str
    detector_spec: DetectorSpec
    one_to_one: ClassVar[bool] = False
    _changes: tuple[tuple[str, object], ...] = ()  # the arguments with which it departs from its scale


class NumberedYolo(YoloModel):
    """YOLOv8 or a successor. Their originals number the layers in one list."""

    scales: ClassVar = SCALES["YOLO11"]
    head_number: ClassVar = 23

    def __init__(
        self,
        num_classes: int,
        *,
        scale: Literal["n", "s", "m", "l", "x"] = "n",
        task: str = "detect",
        keypoints: tuple[int, int] = COCO_KEYPOINTS,
        sigmas: Sequence[float] | None = None,
        input_size: Size = 640,
        features: Sequence[int] | None = None,
        depth: float | None = None,
        class_features: int | None = None,
        task_features: int | None = None,
        sppf_activation: Literal["silu", "linear"] | None = None,
        norm: Norm = nn.BatchNorm,
        rngs: nnx.Rngs,
    ) -> None:
        op = type(self).__name__
        checks.choice(op, "scale", scale, self.scales)
        checks.choice(op, "sppf_activation", sppf_activation or "silu", ("silu", "linear"))
        if features is not None:
            features = checks.per_axis(op, "features", features, 5)
        if depth is not None and not 0 < depth <= 100:
            raise JdlError(f"{op}: depth is a factor above 0, such as 0.5, not {depth!r}")
        shape = input_shape(op, input_size)
        nms = not self.one_to_one
        self.detector_spec = detector_spec(
            shape, task=task, keypoints=keypoints, sigmas=sigmas, nms=nms, best_class=nms
        )
        self.scale = scale
        changes = {"features": features, "depth": depth, "sppf_activation": sppf_activation}
        self._changes = tuple((name, value) for name, value in changes.items() if value is not None)
        options = conv_options(norm, rngs)
        head = functools.partial(nn.DecoupledHead, num_classes=num_classes, task=task, keypoints=keypoints, **options)
        head = functools.partial(head, class_features=class_features, task_features=task_features)
        usual = self.scales[scale]
        self._build(features or usual.features, depth or usual.depth, sppf_activation, head, options)

    def _build(
        self, features: Sequence[int], depth: float, pooling: str | None, head: HeadFactory, options: BlockOptions
    ) -> None:
        """Makes the backbone, the neck and the head. `pooling` is the activation of the SPPF's first convolution."""
        raise NotImplementedError

    def __call__(self, x: jax.Array) -> tuple[jax.Array, ...]:
        return self.head(self.neck(self.backbone(x)))

    @property
    def layer_aliases(self) -> dict[str, str]:
        """The path of the submodule that a dump's "layer_<i>" stands for, where i is the original's number."""
        first = len(self.backbone.layers)
        # The numbers in between belong to upsampling and concatenation.
        neck = {2: "top_down.1", 5: "top_down.0", 6: "downsamples.0", 8: "bottom_up.0"}
        neck |= {9: "downsamples.1", 11: "bottom_up.1"}
        aliases = {f"layer_{index}": f"backbone.layers.{index}" for index in range(first)}
        return aliases | {f"layer_{first + index}": f"neck.{path}" for index, path in neck.items()}


@architecture_of.register
def _architecture(model: YoloModel) -> dict[str, Any] | None:
    spec, head = model.detector_spec, model.head
    # A file cannot hold a user's subclass, decoder or loss.
    if not type(model).__module__.startswith("jdl.") or not isinstance(spec.decode, AnchorFreeDecoder):
        return None
    rules = spec.decode.head
    usual = AnchorFree(head.task, STRIDES, model.one_to_one, rules.keypoints, rules.sigmas)
    if (spec.decode, spec.loss) != (usual.decode, usual.loss):
        return None
    options: dict[str, object] = {
        "num_classes": head.num_classes,
        "scale": model.scale,
        "class_features": head.class_features,
    }
    if head.task_head is not None:
        options |= {"task": head.task, "task_features": head.task_head.features}
    if head.task == "pose":
        options |= {"keypoints": rules.keypoints, "sigmas": rules.sigmas}
    return described(model, type(model), **options, **dict(model._changes))
