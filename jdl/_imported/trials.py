"""Tries every family and convention of pixels that a graph admits on one image, for a user to choose from."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jdl import ops
from jdl._backend.overlaps import Selection
from jdl._base.detector import DetectorSpec
from jdl._images.inputs import network_input
from jdl._imported.columns import Decoded, Outputs
from jdl._imported.evidence import Evidence, Size
from jdl._imported.families import FAMILIES
from jdl._imported.family import Reading
from jdl._imported.front import Front
from jdl._imported.model import ImportedModel
from jdl._imported.opening import is_rightly_fed, with_family
from jdl._imported.options import UserConvention
from jdl._imported.recognition import attempt, detector_spec
from jdl.inference import SCORE_THRESHOLD, for_inference

_IMAGENET = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)
_OF_CAFFE = UserConvention(mean=(104, 117, 123), std=1, bgr=True)
_COMMON_PIXELS = (
    _OF_CAFFE,
    UserConvention(mean=_IMAGENET[0], std=_IMAGENET[1], bgr=False),
    UserConvention(mean=0, std=255, bgr=False),
    UserConvention(mean=0, std=1, bgr=True),
    UserConvention(mean=127.5, std=127.5, bgr=False),
)
_RARE_PIXELS = (
    UserConvention(mean=_IMAGENET[0][::-1], std=_IMAGENET[1][::-1], bgr=True),
    UserConvention(mean=0, std=255, bgr=True),
    UserConvention(mean=0, std=1, bgr=False),
    UserConvention(mean=127.5, std=127.5, bgr=True),
)
# One image is weak evidence, so other pixels must do clearly better than a family's own.
_OWN, _COMMON, _RARE = 1.0, 0.8, 0.7
_OVERDRIVEN = 0.1  # Far larger pixels than a network was trained on give it confident nonsense.
_BEST = 5  # objects that a trial is judged by


class Trial(NamedTuple):
    options: UserConvention
    classes: Sequence[int | str]  # of the objects that it finds, the best first
    scores: Sequence[float]
    merit: float


class _Candidate(NamedTuple):
    options: UserConvention
    weight: float
    spec: DetectorSpec
    names: Sequence[str] | None


def ranked_trials(model: ImportedModel, pixels: np.ndarray, user: UserConvention) -> list[Trial]:
    """`model` has no family. Wrong pixels can give high scores too, but seldom to the same boxes in a mirror."""
    predictor = for_inference(model)
    trials = []
    for options, weight, spec, names in _candidates(model, user):
        x = network_input(pixels, spec)[None]
        views = [_decoded(spec.decode, spec.input_shape[:2], predictor(each)) for each in (x, x[:, :, ::-1].copy())]
        found, support = jax.device_get(_selected(*views[0], *views[1], 0.45 if spec.nms else 1))
        classes = [names[each] if names else int(each) for each in found.class_id[found.valid]]
        margins = (np.array([found.scores, support]) - SCORE_THRESHOLD).clip(0)  # A weak object adds little.
        merit = weight * float(margins.prod(0)[:_BEST].sum())
        trials.append(Trial(options, classes, found.scores[found.valid].tolist(), merit))
    return sorted(trials, key=lambda each: -each.merit)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _decoded(decode: Callable[[Outputs, Size], Decoded], size: Size, outputs: Outputs) -> tuple[jax.Array, ...]:
    return tuple(each[0] for each in decode(outputs, size)[:2])


@functools.partial(jax.jit, static_argnums=4)
def _selected(
    boxes: jax.Array, scores: jax.Array, mirror_boxes: jax.Array, mirror_scores: jax.Array, iou: float
) -> tuple[Selection, jax.Array]:
    """The objects, and the score that each has in the mirrored image."""
    found = ops.nms(boxes, scores.max(1), labels=scores.argmax(1), score_threshold=SCORE_THRESHOLD, iou_threshold=iou)
    x1, y1, x2, y2 = mirror_boxes.T
    is_same = ops.box_iou(found.boxes[:, None], jnp.stack([1 - x2, y1, 1 - x1, y2], 1)[None]) > 0.6
    return found, jnp.where(is_same, mirror_scores.T[found.class_id], 0).max(1)


def _candidates(model: ImportedModel, user: UserConvention) -> Iterator[_Candidate]:
    graph = model.graph()
    evidence = Evidence(graph)
    front = Front(evidence)
    is_colour = graph.input.shape[2] == 3
    is_caffe_ssd = evidence.has("PriorBox")  # Its family follows from its format, but its pixels do not.
    for family in ["caffe_ssd"] if is_caffe_ssd else FAMILIES:
        if not isinstance(reading := attempt(family, evidence), Reading):
            continue
        usual = with_family(front, family, reading, UserConvention()).convention.spec
        own = _OF_CAFFE if is_caffe_ssd else UserConvention()
        choices = {own: _OWN, own._replace(bgr=not (own.bgr or usual.get("bgr"))): _COMMON}
        choices = dict.fromkeys(_RARE_PIXELS, _RARE) | dict.fromkeys(_COMMON_PIXELS, _COMMON) | choices
        tried: list[np.ndarray] = []
        for pixels, weight in sorted(choices.items(), key=lambda item: -item[1]):
            if not is_colour and isinstance(pixels.mean, tuple):
                continue
            spec = detector_spec(with_family(front, family, reading, pixels), evidence)
            assert spec is not None
            key = np.array([np.resize(each, 3) for each in (spec.mean, spec.std, spec.bgr and is_colour)])
            if not any(np.allclose(key, each, rtol=0.02) for each in tried) and is_rightly_fed(front, family, spec):
                tried.append(key)
                is_overdriven = 8 * key[1].mean() < tried[0][1].mean()
                options = pixels._replace(family=None if is_caffe_ssd else family, anchors=user.anchors)
                yield _Candidate(
                    options, _OVERDRIVEN if is_overdriven else weight, spec, model.class_names or reading.names
                )
