"""The loss of each family that can be fine-tuned. They take a refitted graph's `logits`."""

import dataclasses

import jax
import numpy as np

from jdl import ops, ssd
from jdl._backend.grids import from_yolox
from jdl._imported.columns import Outputs
from jdl._imported.evidence import Size

_VARIANCES = np.array([0.1, 0.1, 0.2, 0.2], np.float32)


@dataclasses.dataclass(frozen=True)
class Aligned:
    strides: tuple[int, ...]
    one_to_one: bool = False

    def __call__(self, logits: Outputs, boxes: jax.Array, labels: jax.Array, size: Size) -> dict[str, jax.Array]:
        box_logits, class_logits = from_yolox(*logits) if len(logits) == 3 else logits
        top_k, keep = (7, 1) if self.one_to_one else (10, None)
        terms = ops.task_aligned_loss(
            box_logits, class_logits, boxes, labels, size, strides=self.strides, top_k=top_k, keep=keep
        )
        return terms._asdict()


def multibox(logits: Outputs, boxes: jax.Array, labels: jax.Array, size: Size) -> dict[str, jax.Array]:
    codes, class_logits, table = logits
    priors, variances = table[0].reshape(2, -1, 4)
    codes = codes.reshape(len(codes), -1, 4) * (variances / _VARIANCES[None])[None]
    return ssd.multibox_loss(codes, class_logits, priors, boxes, labels, padding_label=-1)._asdict()
