"""The loss of a Darknet network's heads."""

import dataclasses
from collections.abc import Mapping, Sequence

import jax

from jdl import ops
from jdl._base.dialects import WARM_UP_IMAGES
from jdl._base.errors import ShapeError
from jdl._modules.trainable import Loss
from jdl.darknet._config import Config, blame
from jdl.darknet._training_keys import RegionKeys, YoloKeys, all_anchors, read_keys, trainable_heads
from jdl.darknet.sections.heads import YoloSection

_FINE_TUNING = {
    "iou_loss": "ciou",
    "exact_box_gradient": True,
    "iou_normalizer": 3.0,
    "iou_objectness": True,
    "obj_normalizer": 1.0,
    "objectness_smooth": False,
    "ignore_thresh": 0.7,
    "dialect": "alexeyab",
}


def heads_loss(config: Config, changes: Mapping[str, object]) -> Loss:
    """Builds the loss that the cfg describes. `changes` replace the options of the heads that have them."""
    heads = []
    for layer, head in trainable_heads(config).items():
        options = read_keys(YoloKeys if isinstance(head, YoloSection) else RegionKeys, layer.block, config.dialect)
        wanted = {
            name: value for name, value in {"dialect": config.dialect, **changes}.items() if name in vars(options)
        }
        heads.append((layer, head, dataclasses.replace(options, **wanted)))

    def loss(
        outputs: Sequence[jax.Array],
        boxes: jax.Array,
        labels: jax.Array,
        size: tuple[int, int],
        seen: jax.Array | int = WARM_UP_IMAGES,
    ) -> dict[str, jax.Array]:
        if not isinstance(outputs, Sequence) or len(outputs) != len(heads):
            raise ShapeError(f"darknet_loss: needs the model's result, a tuple of {len(heads)} arrays")
        parts = []
        for (layer, head, options), raw in zip(heads, outputs, strict=True):
            with blame(layer):
                if isinstance(options, YoloKeys):
                    anchors = all_anchors(head)
                    parts.append(ops.yolo_loss(raw, boxes, labels, anchors, size, mask=head.slots(), options=options))
                elif isinstance(options, RegionKeys):
                    parts.append(ops.region_loss(raw, boxes, labels, head.anchor_sizes(), seen=seen, options=options))
        return jax.tree.map(lambda *terms: sum(terms) / outputs[0].shape[0], *parts)._asdict()

    return loss


@dataclasses.dataclass(frozen=True)
class FineTuningLoss:
    """The loss in a network's `detector_spec`. It reads the cfg when called, so a faulty key never stops inference."""

    config: Config

    def __call__(
        self, outputs: Sequence[jax.Array], boxes: jax.Array, labels: jax.Array, size: tuple[int, int]
    ) -> dict[str, jax.Array]:
        return heads_loss(self.config, _FINE_TUNING)(outputs, boxes, labels, size)
