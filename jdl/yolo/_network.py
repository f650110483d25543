"""What the anchor-free YOLOs share."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from flax import nnx

from jdl import nn
from jdl._backend.windows import Size
from jdl._base import checks
from jdl._base.detector import DetectorSpec
from jdl._modules.building import BlockOptions
from jdl._modules.model import Model
from jdl._modules.tensors import architecture_of, described
from jdl._tasks.anchor_free import AnchorFree


class Scale(NamedTuple):
    depth: float
    width: float
    max_features: int = 1024

    def features(self, *counts: int) -> list[int]:
        return [8 * math.ceil(min(count, self.max_features) * self.width / 8) for count in counts]

    def repeats(self, count: int) -> int:
        return max(round(count * self.depth), 1)


# The scales of each family. YOLO26 has those of YOLO11.
SCALES = {
    "YOLOX": {"nano": Scale(0.33, 0.25), "tiny": Scale(0.33, 0.375), "s": Scale(0.33, 0.5), "m": Scale(0.67, 0.75),
              "l": Scale(1, 1), "x": Scale(1.33, 1.25)},
    "YOLOv8": {"n": Scale(0.33, 0.25), "s": Scale(0.33, 0.5), "m": Scale(0.67, 0.75, 768), "l": Scale(1, 1, 512),
               "x": Scale(1, 1.25, 512)},
    "YOLO11": {"n": Scale(0.5, 0.25), "s": Scale(0.5, 0.5), "m": Scale(0.5, 1, 512), "l": Scale(1, 1, 512),
               "x": Scale(1, 1.5, 512)},
}  # fmt: skip


def conv_options(rngs: nnx.Rngs) -> BlockOptions:
    return {"activation": "silu", "epsilon": 1e-3, "momentum": 0.97, "rngs": rngs}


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


class Yolo(Model):
    backbone: Backbone
    neck: nn.PAN
    head: nn.DecoupledHead
    scale: str
    detector_spec: DetectorSpec
    one_to_one = False

    def __call__(self, x: jax.Array) -> tuple[jax.Array, ...]:
        return self.head(self.neck(self.backbone(x)))


class NumberedYolo(Yolo):
    """A network whose original numbers its layers in one list."""

    @property
    def layer_aliases(self) -> dict[str, str]:
        """The path of the submodule that a dump's "layer_<i>" stands for, where i is the original's number."""
        first = len(self.backbone.layers)
        # The numbers in between belong to upsampling and concatenation.
        neck = {
            2: "top_down.1",
            5: "top_down.0",
            6: "downsamples.0",
            8: "bottom_up.0",
            9: "downsamples.1",
            11: "bottom_up.1",
        }
        aliases = {f"layer_{index}": f"backbone.layers.{index}" for index in range(first)}
        return aliases | {f"layer_{first + index}": f"neck.{path}" for index, path in neck.items()}


@architecture_of.register
def _architecture(model: Yolo) -> dict[str, Any] | None:
    spec = model.detector_spec
    usual = AnchorFree(one_to_one=model.one_to_one)
    # A file cannot hold a user's subclass, decoder or loss.
    if not type(model).__module__.startswith("jdl.") or (spec.decode, spec.loss) != (usual.decode, usual.loss):
        return None
    head = model.head
    return described(
        model, type(model), num_classes=head.num_classes, scale=model.scale, class_features=head.class_features
    )
