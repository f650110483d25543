"""Holds each layer of a network to a dump."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from flax import nnx

from jdl._base import checks
from jdl._base.errors import DataError, JdlError, ShapeError
from jdl.comparison._dump import INPUT, Dump, DumpLike, opened
from jdl.comparison._layouts import LAYOUTS, arranged, input_shapes
from jdl.comparison._running import error_between, steps
from jdl.comparison._suspects import diagnose
from jdl.darknet import Network
from jdl.darknet._network import require_network

_MOST_UNEXPLAINED = 5  # after this many, more trials would only cost time


class LayerComparison(NamedTuple):
    layer: int
    type: str
    shape: tuple[int, ...]
    error: float
    matches: bool
    cause: str | None = None
    unchecked: tuple[int, ...] = ()


@dataclasses.dataclass(frozen=True)
class Comparison:
    """What `jdl.compare` found. It is true if every layer matches.

    Attributes:
        layers: a named tuple for each layer that the dump holds. It has the index as `layer`, the section's `type`,
            the NHWC `shape` of jdl's output, and whether it `matches`. `error` is the largest |jdl - dump| /
            (1 + |dump|), infinite for NaN or another shape. `cause` is the usual mistake that accounts for a
            difference, or None. `unchecked` lists the earlier layers that it was computed through, as the dump
            lacks them: the fault may be theirs.
        layout: "NHWC" or "NCHW", as the dump was read.

    Example:
        >>> model = jdl.pretrained("demo")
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


def compare(model: Network, dump: DumpLike, *, tolerance: float = 1e-4, layout: str | None = None) -> Comparison:
    """Checks a Darknet network against another runtime's dump, and looks for the cause of each difference.

    Each layer gets the dump's version of its inputs, so one fault does not hide the next. The causes tried are
    the other reorg layout, another batch norm epsilon, BGR or unscaled input, SAME padding, a transposed dump
    and another activation.

    Args:
        dump: a .npz or a mapping that has "input", and "layer_0" and so on for any of the layers; or a folder of
            raw float32 files, named like input.bin and layer0_out.bin.
        tolerance: a layer matches if |jdl - dump| <= tolerance * (1 + |dump|) everywhere.
        layout: "NHWC" or "NCHW", for arrays whose shape does not tell. None takes the one that matches more layers.

    Example:
        >>> model, x = jdl.pretrained("demo"), np.random.default_rng(0).random((1, 16, 24, 3))
        >>> dump = {"input": x, "layer_0": model.activations(x[..., ::-1])[0]}
        >>> print(jdl.compare(model, dump).first_difference.cause)
        it matches with the input's channels reversed: one side has BGR, and Darknet takes RGB
    """
    model = nnx.clone(require_network("compare", model))
    model.eval()
    if not 0 <= tolerance < np.inf:
        raise JdlError(f"compare: tolerance must be a number of at least 0, not {tolerance}")
    if layout is not None:
        checks.choice("compare", "layout", layout, LAYOUTS)
    with opened(dump) as found:
        if (last := max(found.arrays)) >= len(model.layers):
            raise DataError(
                f"{found.arrays[last].name}: {model._config.path} has only layers 0 to {len(model.layers) - 1}; "
                "they count from 0, after [net]"
            )
        inputs, modules = _inputs(model, found, layout or found.layout), dict(enumerate(model.layers))
        layout = _likeliest(model, modules, found, inputs, tolerance)
        rows, unexplained = [], 0
        for step in steps(model._config, modules, found, inputs[layout], layout):
            error, cause = error_between(step.got, step.reference(step.got.shape)), None
            if error > tolerance and unexplained < _MOST_UNEXPLAINED:
                cause = diagnose(step, modules, tolerance)
                unexplained += cause is None
            name, unchecked = (step.layer.number, step.layer.name), tuple(each.number for each in step.span[:-1])
            rows.append(LayerComparison(*name, step.got.shape, error, error <= tolerance, cause, unchecked))
    if not rows:
        raise DataError(f"{found.name}: holds only a [cost] layer, which computes nothing to compare")
    return Comparison(tuple(rows), layout)


def _inputs(model: Network, dump: Dump, layout: str | None) -> dict[str, Any]:
    """The input in NHWC, for each layout that the dump may have."""
    name, x = dump.arrays[INPUT].name, dump.arrays[INPUT].read().astype(np.float32, copy=False)
    if not np.isfinite(x).all():
        raise DataError(f"{name}: holds NaN or infinity")
    shapes = input_shapes(dump, x, model.input_shape)
    likeliest = next(iter(shapes.values()))
    return {each: arranged(x, shapes.get(each, likeliest), each) for each in ([layout] if layout else shapes)}


def _likeliest(model: Network, modules: Mapping[int, Any], dump: Dump, inputs: dict[str, Any], tolerance: float) -> str:
    """Misread numbers are far off, so the layout with more layers that are nearly right is the dump's."""
    scores = dict.fromkeys(inputs, 0)
    for layout, x in inputs.items() if len(inputs) > 1 else ():
        errors = []
        with contextlib.suppress(ShapeError):  # height and width were misread too
            for step in steps(model._config, modules, dump, x, layout):
                errors.append(error_between(step.got, step.reference(step.got.shape)))
        scores[layout] = sum((error <= tolerance) + (error <= 0.1) for error in errors)
        if errors and max(errors) <= tolerance:
            break
    return max(scores, key=scores.__getitem__)
