"""The decoder and the loss of an anchor-free head, for jdl's networks and for imported graphs alike."""

import dataclasses
from collections.abc import Sequence
from typing import Any, TypedDict

import jax
import jax.numpy as jnp
import numpy as np

from jdl import ops
from jdl._backend.dtypes import widen
from jdl._backend.sharding import reshape_images
from jdl._base.errors import JdlError, ShapeError
from jdl._base.skeleton import Skeleton, oks_sigmas
from jdl._images.resizing import Size

STRIDES = (8, 16, 32)
COCO_KEYPOINTS = (17, 3)

# How each family prepares its pixels, as fields of a `DetectorSpec`.
ULTRALYTICS_PIXELS: dict[str, Any] = {"letterbox": "centred", "pad_value": 114 / 255, "align_corners": False}
YOLOX_PIXELS: dict[str, Any] = ULTRALYTICS_PIXELS | {"letterbox": "top_left", "bgr": True, "std": 1 / 255}

Outputs = Sequence[jax.Array]
Terms = dict[str, jax.Array]


@dataclasses.dataclass(frozen=True)
class AnchorFree:
    """What a head's outputs mean.

    They are box logits [N, K, 4 * bins] and class logits [N, K, classes], then a task's values [N, K, E], and then the
    prototypes of masks. A head with one bin gives keypoints and angles directly too, as YOLO26's does.

    Attributes:
        task: "detect", "segment", "pose" or "obb".
        strides: the stride of each map that the head reads.
        one_to_one: the head learns to predict each object once. In training, a second head's outputs may follow.
        keypoints: for "pose", the number of points and the values of each.
        sigmas: for "pose", each point's tolerance in the loss, if they are not the usual ones.
        yolox: the outputs are YOLOX's codes [N, K, 4], its class logits, and its objectness logits [N, K, 1].
    """

    task: str = "detect"
    strides: tuple[int, ...] = STRIDES
    one_to_one: bool = False
    keypoints: tuple[int, int] = COCO_KEYPOINTS
    sigmas: tuple[float, ...] | None = None
    yolox: bool = False

    # Bound methods of equal objects differ, and jit would compile a model again for each spec that held one.
    @property
    def decode(self) -> "AnchorFreeDecoder":
        return AnchorFreeDecoder(self)

    @property
    def loss(self) -> "AnchorFreeLoss":
        return AnchorFreeLoss(self)

    def for_task(self, task: str, skeleton: Skeleton | None) -> "AnchorFree":
        """The head keeps its own sigmas, unless the data set states others or has other keypoints."""
        keypoints, sigmas = head_keypoints(skeleton), skeleton and skeleton.sigmas
        if skeleton and keypoints == self.keypoints and sigmas in (None, oks_sigmas(skeleton._replace(sigmas=None))):
            sigmas = self.sigmas or sigmas
        return dataclasses.replace(self, task=task, keypoints=keypoints, sigmas=sigmas)

    def boxes(self, box_logits: jax.Array, size: Size) -> jax.Array:
        """Decodes the upright boxes alone, for a file that gives its scores ready."""
        distances = _yolox_distances(box_logits) if self.yolox else box_logits
        return ops.decode_anchor_free(distances, distances[..., :1], size, strides=self.strides)[0]


def head_keypoints(skeleton: Skeleton | None) -> tuple[int, int]:
    return COCO_KEYPOINTS if skeleton is None else (skeleton.points, 2 + skeleton.has_visibility)


@dataclasses.dataclass(frozen=True)
class AnchorFreeDecoder:
    head: AnchorFree

    def __call__(self, outputs: Outputs, size: Size) -> tuple[jax.Array, ...]:
        return _PREDICTIONS[self.head.task](self.head, outputs, size).decoded()


@dataclasses.dataclass(frozen=True)
class AnchorFreeLoss:
    head: AnchorFree

    def __call__(self, outputs: Outputs, boxes: jax.Array, labels: jax.Array, size: Size, *targets: jax.Array) -> Terms:
        kind = _PREDICTIONS[self.head.task]
        if len(targets) != (self.head.task != "detect"):
            raise JdlError(
                f"loss: the task {self.head.task!r} has {int(self.head.task != 'detect')} targets after the size, but "
                f"got {len(targets)}. Call loss(outputs, batch.boxes, batch.labels, size, *batch[3:]) on such data"
            )

        def terms(outputs: Outputs, top_k: int, keep: int | None) -> Terms:
            matching = _Matching(strides=self.head.strides, top_k=top_k, keep=keep)
            return kind(self.head, outputs, size).terms(boxes, labels, matching, *targets)

        if not self.head.one_to_one:
            return terms(outputs, 10, None)
        if len(outputs) < 2 * kind.arrays:
            return terms(outputs, 7, 1)
        first = {f"one_to_one_{name}": term for name, term in terms(outputs, 7, 1).items()}
        return first | terms(outputs[len(outputs) // 2 :], 10, None)


class _Matching(TypedDict):
    strides: tuple[int, ...]
    top_k: int
    keep: int | None


class _BoxPredictions:
    """One head's outputs. Each other task is a subclass."""

    arrays = 2

    def __init__(self, head: AnchorFree, outputs: Outputs, size: Size) -> None:
        if not isinstance(outputs, Sequence) or len(outputs) < self.arrays:
            raise ShapeError(
                f"detector_spec: for the task {head.task!r} the model must return {self.arrays} arrays, as "
                f"jdl.nn.DecoupledHead(..., task={head.task!r}) does"
            )
        self.logits = from_yolox(*outputs) if head.yolox else (outputs[0], outputs[1])
        self.extras = outputs[2 : self.arrays]
        self.rule = "yolo26" if outputs[0].shape[-1] == 4 else "yolov8"
        self.head = head
        self.size = size

    def decoded(self) -> tuple[jax.Array, ...]:
        return ops.decode_anchor_free(*self.logits, self.size, strides=self.head.strides)

    def terms(self, boxes: jax.Array, labels: jax.Array, matching: _Matching, *targets: jax.Array) -> Terms:
        terms, assigned = ops.task_aligned_loss(
            *self.logits, boxes, labels, self.size, **matching, return_assignment=True
        )
        return terms._asdict() | self.further_terms(boxes, assigned, *targets)

    def further_terms(self, boxes: jax.Array, assigned: jax.Array, *targets: jax.Array) -> Terms:
        return {}

    def values(self, *shape: int) -> jax.Array:
        """Returns the task's values as [N, K, *shape]."""
        values = self.extras[0]
        if values.shape[2:] != (count := np.prod(shape, dtype=int),):
            raise ShapeError(
                f"detector_spec: the task {self.head.task!r} needs [N, K, {count}] as the model's third array"
                f"{f', for keypoints={shape}' * bool(shape)}, not {list(values.shape)}"
            )
        return reshape_images(values, values.shape[1], *shape)


class _MaskPredictions(_BoxPredictions):
    arrays = 4

    def decoded(self) -> tuple[jax.Array, ...]:
        coefficients, prototypes = map(widen, self.extras)
        return *super().decoded(), coefficients, within_input(prototypes, self.size, self.head.strides[0])

    def further_terms(self, boxes: jax.Array, assigned: jax.Array, *targets: jax.Array) -> Terms:
        (coefficients, prototypes), (masks,) = self.extras, targets
        prototypes = within_input(prototypes, self.size, self.head.strides[0])
        if prototypes.shape[1:3] != masks.shape[2:]:  # The head's finest map does not have stride 8.
            prototypes = ops.resize(prototypes, masks.shape[2:], method="bilinear", rule="pytorch")
        return {"mask": ops.mask_loss(coefficients, prototypes, masks, boxes, assigned)}


class _KeypointPredictions(_BoxPredictions):
    arrays = 3

    def decoded(self) -> tuple[jax.Array, ...]:
        logits = self.values(*self.head.keypoints)
        return *super().decoded(), ops.decode_keypoints(logits, self.size, strides=self.head.strides, rule=self.rule)

    def further_terms(self, boxes: jax.Array, assigned: jax.Array, *targets: jax.Array) -> Terms:
        points, values = self.head.keypoints
        sigmas = oks_sigmas(Skeleton(points, values == 3, sigmas=self.head.sigmas))
        arguments = self.values(points, values), targets[0], boxes, assigned, self.size
        return ops.keypoint_loss(*arguments, sigmas=sigmas, strides=self.head.strides, rule=self.rule)._asdict()


class _RotatedPredictions(_BoxPredictions):
    arrays = 3

    def decoded(self) -> tuple[jax.Array, ...]:
        xywhr, scores = ops.decode_rotated(*self.logits, self.angles(), self.size, strides=self.head.strides)
        return ops.rotated_bounds(xywhr) / np.array([[self.size[::-1] * 2]], xywhr.dtype), scores, xywhr

    def terms(self, boxes: jax.Array, labels: jax.Array, matching: _Matching, *targets: jax.Array) -> Terms:
        return ops.rotated_aligned_loss(
            *self.logits, self.angles(), targets[0], labels, self.size, **matching
        )._asdict()

    def angles(self) -> jax.Array:
        return ops.decode_angles(self.values(), rule=self.rule)


_PREDICTIONS = {
    "detect": _BoxPredictions,
    "segment": _MaskPredictions,
    "pose": _KeypointPredictions,
    "obb": _RotatedPredictions,
}


def within_input(prototypes: jax.Array, size: Size, stride: int = STRIDES[0]) -> jax.Array:
    """Prototypes are the finest map doubled, so their last row and column may lie outside the input. This cuts them."""
    if prototypes.shape[1:3] != tuple(2 * -(-side // stride) for side in size):
        return prototypes
    height, width = (-(-2 * side // stride) for side in size)
    return prototypes[:, :height, :width]


def from_yolox(codes: jax.Array, classes: jax.Array, objectness: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the distances from each cell's centre, and the logit of sigmoid(objectness) * sigmoid(classes)."""
    # logit(sigmoid(a) * sigmoid(b)) = -log(exp(-a) + exp(-b) * (1 + exp(-a)))
    return _yolox_distances(codes), -jnp.logaddexp(-objectness, jax.nn.softplus(-objectness) - classes)


def _yolox_distances(codes: jax.Array) -> jax.Array:
    offsets = codes[..., :2] - 0.5  # YOLOX counts from the cell's corner.
    halves = jnp.exp(jnp.minimum(codes[..., 2:], 8.0)) / 2  # The limit, about 3,000 strides, prevents an overflow.
    return jnp.concatenate([halves - offsets, halves + offsets], -1)
