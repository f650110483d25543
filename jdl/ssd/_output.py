"""From an SSD's codes and scores to its detections."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jdl import ops
from jdl._backend.overlaps import Selection
from jdl._base import checks
from jdl._base.detector import DetectorSpec, PerChannel
from jdl._base.errors import JdlError, ShapeError
from jdl._modules.trainable import Refit, refit_decoder
from jdl.ssd._coding import VARIANCES, Priors, Variances, decode_boxes
from jdl.ssd._loss import multibox_loss


def detection_output(
    codes: jax.Array,
    probabilities: jax.Array,
    priors: Priors,
    *,
    score_threshold: float = 0.01,
    iou_threshold: float = 0.45,
    top_k: int = 400,
    max_detections: int = 200,
    variances: Variances = VARIANCES,
) -> Selection:
    """Caffe's DetectionOutput, with a fixed-size result like that of `jdl.ops.nms`. Boxes are not clipped.

    For each class but the background, the `top_k` best scores above the threshold go through NMS. The best
    `max_detections` of each image are kept.

    Args:
        codes: [..., K, 4].
        probabilities: [..., K, classes], the softmax of the logits.
        priors: [K, 4], as (x1, y1, x2, y2) in fractions of the input.
        score_threshold: only scores above this count.
        iou_threshold: a box is suppressed if it overlaps a better one of its class by more than this.
        top_k: how many of each class's best boxes enter NMS.
        max_detections: the length of the result.
        variances: the divisors of the centre's code and of the size's code.

    Example:
        >>> priors, probabilities = jnp.array([[0, 0, 0.5, 1]]), jnp.array([[0.7, 0.0, 0.3]])
        >>> print(jdl.ssd.detection_output(jnp.zeros((1, 4)), probabilities, priors, max_detections=2).class_id)
        [ 2 -1]
    """
    boxes = decode_boxes(codes, priors, variances=variances)
    scores = checks.floats("detection_output", "probabilities", probabilities)
    if scores.shape[:-1] != boxes.shape[:-1]:
        raise ShapeError(f"detection_output: codes {boxes.shape} and probabilities {scores.shape} must share [..., K]")
    ranks = jnp.argsort(jnp.argsort(-jax.lax.stop_gradient(scores), -2), -2)
    competing = (ranks < checks.positive("detection_output", "top_k", top_k)) & _foreground(scores)
    scores = jnp.where(competing, scores, -jnp.inf)
    return ops.nms(
        boxes, scores, max_detections=max_detections, score_threshold=score_threshold, iou_threshold=iou_threshold
    )


def _foreground(scores: jax.Array) -> jax.Array:
    return jnp.broadcast_to(jnp.arange(scores.shape[-1]) > 0, scores.shape)


@dataclasses.dataclass(frozen=True, eq=False)
class PriorDecoder:
    priors: Priors
    variances: Variances = VARIANCES
    max_growth: float | None = None
    clip: bool = False

    def __call__(self, outputs: tuple[jax.Array, jax.Array], size: tuple[int, int]) -> tuple[jax.Array, jax.Array]:
        codes, logits = outputs
        boxes = decode_boxes(codes, self.priors, variances=self.variances, max_growth=self.max_growth)
        scores = jax.nn.softmax(logits.astype(boxes.dtype))
        return boxes.clip(0, 1) if self.clip else boxes, jnp.where(_foreground(scores), scores, 0)

    def loss(
        self, outputs: tuple[jax.Array, jax.Array], boxes: jax.Array, labels: jax.Array, size: tuple[int, int]
    ) -> dict[str, jax.Array]:
        codes, logits = outputs
        terms = multibox_loss(codes, logits, self.priors, boxes, labels, variances=self.variances, padding_label=-1)
        return terms._asdict()

    def spec(self, input_shape: tuple[int, int, int], mean: PerChannel, std: PerChannel) -> DetectorSpec:
        options: dict[str, Any] = {"align_corners": False, "mean": mean, "std": std, "background": True}
        return DetectorSpec(input_shape=input_shape, decode=self, loss=self.loss, **options)


@refit_decoder.register
def _keep_size(decode: PriorDecoder, spec: DetectorSpec, refit: Refit) -> DetectorSpec:
    if refit.input_size not in (None, tuple(spec.input_shape[:2])):
        raise JdlError("input_size cannot change, as this model's priors fix it")
    return spec


def detector_spec(
    input_shape: tuple[int, int, int],
    priors: Priors,
    *,
    mean: PerChannel = 0.0,
    std: PerChannel = 1.0,
    variances: Variances = VARIANCES,
) -> DetectorSpec:
    """Lets jdl detect with and train an SSD of your own, which returns (codes [N, K, 4], logits [N, K, classes]).

    Images are stretched as OpenCV does it. Classes keep their numbers, so class 0 is never reported.

    Args:
        input_shape: (height, width, channels) of the input.
        priors: [K, 4], as (x1, y1, x2, y2) in fractions of the input.
        mean: is subtracted from pixels in [0, 1]: one number, or one per channel.
        std: then divides them: one number, or one per channel.
        variances: the divisors of the centre's code and of the size's code.

    Example:
        >>> def model(x):
        ...     return jnp.zeros((1, 1, 4)), jnp.array([[[0.0, 2.0]]])
        >>> spec = jdl.ssd.detector_spec((8, 8, 3), np.array([[0, 0, 0.5, 1]]))
        >>> print(jdl.detect(jdl.for_inference(model, detector_spec=spec), np.zeros((30, 40))).xyxy)
        [[ 0.  0. 20. 30.]]
    """
    return PriorDecoder(priors, variances).spec(input_shape, mean, std)
