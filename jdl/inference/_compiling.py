"""Joins a predictor and its decoding into a `CompiledDetector`."""

import dataclasses
import functools
import operator
import weakref
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jdl._backend import dispatch
from jdl._backend.windows import Size
from jdl._base import checks
from jdl._base.detector import DetectorSpec, SparseDecoder, require_spec
from jdl._base.errors import JdlError, ShapeError
from jdl._tasks import task_named
from jdl.inference._predictor import Predictor
from jdl.inference._scanning import CompiledDetector
from jdl.inference._storing import Parts

_ACCELERATOR_BATCH = 8  # On a CPU a batch saves nothing.

_PROMISING = 128  # boxes that are decoded first

Decoder = Callable[[Any], tuple[jax.Array, ...]]

# For each predictor and input shape, the compiled decoders and the number of classes.
_known: weakref.WeakKeyDictionary[Predictor, dict[Any, tuple[list[Decoder], int]]] = weakref.WeakKeyDictionary()


def compiled_detector(predictor: Predictor, size: Size | None = None) -> CompiledDetector:
    spec = _spec_of(predictor)
    if size is not None:
        height, width = checks.per_axis("detect", "size", size, 2)
        spec = dataclasses.replace(spec, input_shape=(height, width, spec.input_shape[2]))
        checks.image_shape("detect: a size", spec.input_shape)
    batch_size = 1 if dispatch.default_platform() == "cpu" else _ACCELERATOR_BATCH
    decoders, classes = _decoders(predictor, spec, batch_size)
    resized = functools.partial(compiled_detector, predictor) if spec.pad_to_multiple and size is None else None
    return CompiledDetector(predictor, decoders, spec, predictor.names, classes, batch_size, resized)


def parts_of(predictor: Predictor, detector: CompiledDetector) -> Parts:
    """Returns what `store` keeps of a detector. Its predictor's implementation must have been named."""
    x = jax.ShapeDtypeStruct((1, *detector.spec.input_shape), np.float32)
    network = predictor._for_input(x)
    [weights] = network.args
    outputs, structure = jax.tree.flatten(jax.eval_shape(network, x))

    def exported(function: Callable[..., Any], *arguments: Any) -> jax.export.Exported:
        allowed = [jax.export.DisabledSafetyCheck.custom_call("jdl_program")]
        return jax.export.export(jax.jit(function), disabled_checks=allowed)(*arguments)

    def of_leaves(decode: Decoder) -> Decoder:
        return lambda leaves: decode(jax.tree.unflatten(structure, leaves))

    first = exported(lambda weights, x: jax.tree.leaves(network.func(weights, x)), weights, x)
    return Parts([first, *(exported(of_leaves(decode), outputs) for decode in detector.decoders)], weights)


def _spec_of(predictor: Predictor) -> DetectorSpec:
    """Returns the predictor's `detector_spec`, or raises an error that says how to get one."""
    if not isinstance(predictor, Predictor):
        raise JdlError(f"detect: takes jdl.for_inference(model), not a {type(predictor).__name__}")
    return require_spec("detect", predictor)


def _decoders(predictor: Predictor, spec: DetectorSpec, batch_size: int) -> tuple[list[Decoder], int]:
    known = _known.setdefault(predictor, {})
    shape = tuple(spec.input_shape)
    if shape in known:
        return known[shape]

    task = task_named(spec.task)

    def decode(outputs: Any) -> list[jax.Array]:
        results = [each.astype(jnp.float32) for each in spec.decode(outputs, spec.input_shape[:2])]
        boxes, scores, *extras = (each.shape for each in results)
        is_sound = len(scores) == 3 and boxes == (*scores[:2], 4) and all(each[:2] == boxes[:2] for each in extras[:1])
        if not is_sound or not task.fits([each[1 if at else 2 :] for at, each in enumerate(extras)]):
            raise ShapeError(
                f"detect: decode must return boxes [N, K, 4] and scores [N, K, classes]{task.extras} for the task "
                f"{spec.task!r}, not {' and '.join(str(list(each.shape)) for each in results)}"
            )
        return results

    @jax.jit
    def every_box(outputs: Any) -> tuple[jax.Array, ...]:
        boxes, scores, *extras = decode(outputs)
        return boxes, scores, jnp.full(len(scores), -jnp.inf), *extras

    @jax.jit
    def promising_boxes(outputs: Any) -> tuple[jax.Array, ...]:
        """XLA fuses the gather with the arithmetic before it, which saves most of the other boxes' decoding."""
        bounds = score_bounds(outputs)
        best, places = jax.lax.top_k(bounds, _PROMISING)
        results = decode(outputs)
        boxes, scores, *shapes = (jax.vmap(operator.getitem)(each, places.sort()) for each in results[:3])
        bound = jnp.where(jnp.isnan(bounds).any(1), jnp.nan, best[:, -1])
        return boxes, scores, bound, *shapes, *results[3:]

    x = jax.ShapeDtypeStruct((1, *shape), np.float32)
    # The program for one image is made only where it will run. Its shapes then cost no second trace.
    outputs = jax.eval_shape(predictor._for_input(x) if batch_size == 1 else predictor._snapshot, x)
    images, count, classes = jax.eval_shape(every_box, outputs)[1].shape
    if images != 1:
        raise ShapeError(f"detect: decode must return boxes [N, K, 4] for N images, but for one it has N = {images}")
    if predictor.names is not None and len(predictor.names) != classes:
        hint = "; its class 0 is the background" if spec.background else ""
        raise JdlError(f"detect: there are {len(predictor.names)} names, but the model has {classes} classes{hint}")
    score_bounds: Any = spec.decode.score_bounds if isinstance(spec.decode, SparseDecoder) else lambda _: None
    has_bounds = count > _PROMISING and jax.eval_shape(score_bounds, outputs) is not None
    known[shape] = [promising_boxes, every_box] if has_bounds else [every_box], classes
    return known[shape]
