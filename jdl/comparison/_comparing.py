"""Compares each layer's output with a reference dump."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np

from jdl._base import checks
from jdl._base.detector import info_of
from jdl._base.errors import DataError, JdlError, ShapeError
from jdl._modules.layers import Layers
from jdl._modules.submodules import layers_of
from jdl.comparison._dump import Dump, DumpLike, Stored, opened
from jdl.comparison._layouts import LAYOUTS, arranged, input_shapes
from jdl.comparison._running import steps
from jdl.comparison._suspects import diagnose

_MAX_UNEXPLAINED = 5  # after this many, more trials would only cost time


class LayerComparison(NamedTuple):
    layer: int | str
    type: str
    shape: tuple[int, ...]
    error: float
    matches: bool
    cause: str | None = None
    unchecked: tuple[int | str, ...] = ()


@dataclasses.dataclass(frozen=True)
class Comparison:
    """What `jdl.compare` found. It is true if every layer matches.

    Attributes:
        layers: a named tuple for each layer that the dump holds. It has Darknet's index or the submodule's path as
            `layer`, its `type`, the NHWC `shape` of jdl's output, and whether it `matches`. `error` is the largest
            |jdl - dump| / (1 + |dump|), infinite for NaN or another shape. `cause` is the usual mistake that accounts
            for a difference, or None. `unchecked` lists the earlier layers that it was computed through, as the dump
            lacks them: the fault may be theirs.
        layout: "NHWC" or "NCHW", as the dump was read.

    Example:
        >>> model = jdl.load("demo")
        >>> found = jdl.compare(model, {"input": np.ones((1, 8, 8, 3)), "layer_0": np.zeros(5)})
        >>> found.matches, found.first_difference.layer
        (False, 0)
    """

    layers: tuple[LayerComparison, ...]
    layout: str

    @property
    def first_difference(self) -> LayerComparison | None:
        return next((layer for layer in self.layers if not layer.matches), None)

    @property
    def matches(self) -> bool:
        return self.first_difference is None

    def __bool__(self) -> bool:
        return self.matches


def compare(
    model: Callable[..., Any], dump: DumpLike | None = None, *, tolerance: float = 1e-4, layout: str | None = None
) -> Comparison:
    """Checks a model against another runtime's dump, and looks for the cause of each difference.

    Each layer gets the dump's version of its inputs, so one fault does not hide the next. The causes tried are
    the other reorg layout, another batch norm epsilon, BGR or unscaled input, another padding, a transposed dump
    or kernel, and another activation.

    Args:
        model: what `jdl.load` returned, or any NNX module that takes one NHWC array.
        dump: a .npz or a mapping that has "input", and any of the layers; or a folder of raw float32 or .npy files.
            Darknet's layers are named like "layer_0" or layer0_out.bin. Any other module's have the names that
            `jdl.summarize` gives them, which are its submodules' paths, such as "backbone.stem", or the names of
            an ONNX or Caffe file's nodes. With None, ONNX Runtime runs the model's own ONNX file on a random image.
        tolerance: a layer matches if |jdl - dump| <= tolerance * (1 + |dump|) everywhere.
        layout: "NHWC" or "NCHW", for arrays whose shape does not tell. None takes the one that matches more layers.

    Example:
        >>> model, x = jdl.load("demo"), np.random.default_rng(0).random((1, 16, 24, 3))
        >>> dump = {"input": x, "layer_0": model.activations(x[..., ::-1])[0]}
        >>> print(jdl.compare(model, dump).first_difference.cause)
        it matches with the input's channels reversed: one side has BGR, and the other RGB
    """
    checks.model("compare", model)
    if not 0 <= tolerance < np.inf:
        raise JdlError(f"compare: tolerance must be a number of at least 0, not {tolerance}")
    if layout is not None:
        checks.choice("compare", "layout", layout, LAYOUTS)
    if dump is None:
        dump = layers_of(model, (1, *own)).reference() if (own := info_of(model).input_shape) else Layers().reference()
        layout = "NHWC"
    with opened(dump) as found:
        reading = _likeliest(_readings(model, found, layout or found.layout), tolerance)
        rows = []
        unexplained = 0
        for step in steps(*reading):
            error = step.error(step.got)
            cause = None
            if error > tolerance and unexplained < _MAX_UNEXPLAINED:
                cause = diagnose(step, tolerance)
                unexplained += cause is None
            layer = step.layer
            unchecked = tuple(each.name for each in step.span[:-1])
            rows.append(
                LayerComparison(layer.name, layer.kind, step.got.shape, error, error <= tolerance, cause, unchecked)
            )
    if not rows:
        raise DataError(f"{found.name}: holds only a [cost] layer, which computes nothing to compare")
    return Comparison(tuple(rows), reading.layout)


class _DumpInLayout(NamedTuple):
    layers: Layers
    arrays: dict[int, Stored]
    x: np.ndarray  # NHWC
    layout: str


def _readings(model: Any, dump: Dump, layout: str | None) -> list[_DumpInLayout]:
    """Reads the dump in each layout that it may have, and in which the model accepts its input."""
    x = dump.input.read().astype(np.float32, copy=False)
    if not np.isfinite(x).all():
        raise DataError(f"{dump.input.name}: holds NaN or infinity")
    shapes = input_shapes(dump, x, info_of(model).input_shape)
    readings = list[_DumpInLayout]()
    refusals = []
    for each in [layout] if layout else shapes:
        shape = shapes.get(each, next(iter(shapes.values())))
        try:
            layers = layers_of(model, shape)
        except (ValueError, TypeError) as error:  # how JAX and Flax refuse a shape
            refusals.append(f"as {each}, {error}")
            continue
        arrays = readings[0].arrays if readings else dump.by_layer(layers)
        readings.append(_DumpInLayout(layers, arrays, cast(np.ndarray, arranged(x, shape, each)), each))
    if not readings:
        raise ShapeError(f"{dump.input.name}: the model does not take its shape {list(x.shape)}: {'; '.join(refusals)}")
    return readings


def _likeliest(readings: list[_DumpInLayout], tolerance: float) -> _DumpInLayout:
    """Misread numbers are far off, so the layout with more layers that are nearly right is the dump's."""
    scores = [0] * len(readings)
    for index, reading in enumerate(readings if len(readings) > 1 else ()):
        errors: list[float] = []
        with contextlib.suppress(ShapeError):  # height and width were misread too
            errors.extend(step.error(step.got) for step in steps(*reading))
        scores[index] = sum((error <= tolerance) + (error <= 0.1) for error in errors)
        if errors and max(errors) <= tolerance:
            break
    return readings[scores.index(max(scores))]
