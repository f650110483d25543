"""The decoder and the loss of an anchor-free head, for jdl's networks and for imported graphs alike."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jdl import ops

STRIDES = (8, 16, 32)

# How each family prepares its pixels, as fields of a `DetectorSpec`.
ULTRALYTICS_PIXELS: dict[str, Any] = {"letterbox": "centred", "pad_value": 114 / 255, "align_corners": False}
YOLOX_PIXELS = ULTRALYTICS_PIXELS | {"letterbox": "top_left", "bgr": True, "std": 1 / 255}

Outputs = Sequence[jax.Array]
Size = tuple[int, int]


@dataclasses.dataclass(frozen=True)
class AnchorFree:
    """What a head's outputs mean. They are box logits [N, K, 4 * bins] and class logits [N, K, classes].

    Attributes:
        strides: the stride of each map that the head reads.
        one_to_one: the head learns to predict each object once. In training, a second head's outputs may follow.
        yolox: the outputs are YOLOX's codes [N, K, 4], its class logits, and its objectness logits [N, K, 1].
    """

    strides: tuple[int, ...] = STRIDES
    one_to_one: bool = False
    yolox: bool = False

    # Bound methods of equal objects differ, and jit would compile a model again for each spec that held one.
    @property
    def decode(self) -> "AnchorFreeDecoder":
        return AnchorFreeDecoder(self)

    @property
    def loss(self) -> "AnchorFreeLoss":
        return AnchorFreeLoss(self)

    def boxes(self, box_logits: jax.Array, size: Size) -> jax.Array:
        """Decodes the upright boxes alone, for a file that gives its scores ready."""
        distances = _yolox_distances(box_logits) if self.yolox else box_logits
        return ops.decode_anchor_free(distances, distances[..., :1], size, strides=self.strides)[0]


@dataclasses.dataclass(frozen=True)
class AnchorFreeDecoder:
    head: AnchorFree

    def __call__(self, outputs: Outputs, size: Size) -> tuple[jax.Array, ...]:
        box_logits, class_logits = from_yolox(*outputs) if self.head.yolox else outputs[:2]
        return ops.decode_anchor_free(box_logits, class_logits, size, strides=self.head.strides)


@dataclasses.dataclass(frozen=True)
class AnchorFreeLoss:
    head: AnchorFree

    def __call__(self, outputs: Outputs, boxes: jax.Array, labels: jax.Array, size: Size) -> dict[str, jax.Array]:
        def terms(outputs: Outputs, top_k: int = 10, keep: int | None = None) -> dict[str, jax.Array]:
            logits = from_yolox(*outputs) if self.head.yolox else outputs[:2]
            strides = self.head.strides
            return ops.task_aligned_loss(
                *logits, boxes, labels, size, strides=strides, top_k=top_k, keep=keep
            )._asdict()

        if not self.head.one_to_one:
            return terms(outputs)
        if len(outputs) < 4:
            return terms(outputs, 7, 1)
        first = {f"one_to_one_{name}": term for name, term in terms(outputs, 7, 1).items()}
        return first | terms(outputs[len(outputs) // 2 :])


def from_yolox(codes: jax.Array, classes: jax.Array, objectness: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the distances from each cell's centre, and the logit of sigmoid(objectness) * sigmoid(classes)."""
    # logit(sigmoid(a) * sigmoid(b)) = -log(exp(-a) + exp(-b) * (1 + exp(-a)))
    return _yolox_distances(codes), -jnp.logaddexp(-objectness, jax.nn.softplus(-objectness) - classes)


def _yolox_distances(codes: jax.Array) -> jax.Array:
    offsets = codes[..., :2] - 0.5  # YOLOX counts from the cell's corner.
    halves = jnp.exp(jnp.minimum(codes[..., 2:], 8.0)) / 2  # The limit, about 3,000 strides, prevents an overflow.
    return jnp.concatenate([halves - offsets, halves + offsets], -1)
