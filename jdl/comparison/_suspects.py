"""Tries the usual mistakes of a port on a layer that differs, and names one if the layer then matches."""

import contextlib
from collections.abc import Callable, Iterator

import jax
import numpy as np

from jdl import ops
from jdl._backend.activations import FUNCTIONS
from jdl._modules.layers import INPUT
from jdl._modules.mistakes import common_mistakes
from jdl.comparison._layouts import read_as
from jdl.comparison._running import Step, error_between

_INPUTS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "it matches with the input's channels reversed: one side has BGR, and the other RGB": lambda x: x[..., ::-1],
    "it matches with the input divided by 255: one side takes pixels from 0 to 1": lambda x: x / 255,
    "it matches with the input multiplied by 255: one side takes pixels from 0 to 1": lambda x: x * 255,
}


def diagnose(step: Step, tolerance: float) -> str | None:
    if not np.isfinite(step.stored).all():
        return "the dump holds NaN or infinity"
    for cause, error in _trials(step):
        if error <= tolerance:
            return cause
    if step.reference(step.got.shape) is None:
        found = list(step.stored.shape) if step.stored.ndim > 1 else f"{step.stored.size:,} values"
        return f"the dump has {found}, and jdl has {list(step.got.shape)} in NHWC, or {step.got.size:,} values"
    return None


def _trials(step: Step) -> Iterator[tuple[str, float]]:
    """Each cause, with the error that would be left without it. The cheap ones come first."""
    if step.stored.size == step.got.size and step.got.ndim == 4:
        for layout in ("NHWC", "NCHW", "NWHC", "NCWH"):
            cause = f"it matches if the dump is transposed: its numbers are in {layout} order"
            yield cause, error_between(step.got, read_as(step.stored, step.got.shape, layout))
    if INPUT in step.known:
        for cause, function in _INPUTS.items():
            yield cause, step.error(step.rerun({}, {**step.known, INPUT: function(step.known[INPUT])}))
    yield from _changed_modules(step)
    yield from _other_activations(step)


def _changed_modules(step: Step) -> Iterator[tuple[str, float]]:
    own = dict(step.layers.mistakes())
    for cause, change in (*own.items(), *(each for each in common_mistakes() if each[0] not in own)):
        modules = {layer.number: change(layer) for layer in step.span if layer.module is not None}
        changed = [layer.name for layer in step.span if modules.get(layer.number) is not None]
        if changed:
            where = "" if changed == [step.layer.name] else f" ({_listed(changed)})"
            with contextlib.suppress(ValueError, TypeError):  # the change gave a shape that a later layer refuses
                yield cause + where, step.error(step.rerun(modules, step.known))


def _listed(names: list[int | str]) -> str:
    if len(names) > 4:
        return f"in {len(names)} layers from {names[0]} to {names[-1]}"
    return f"in layer{'s' * (len(names) > 1)} {', '.join(map(str, names))}"


def _other_activations(step: Step) -> Iterator[tuple[str, float]]:
    if (found := step.layers.without_activation(step.layer)) is None:
        return
    own, module = found
    bare = jax.device_put(step.rerun({step.layer.number: module}, step.known))
    for name in ("linear", "relu", *sorted(FUNCTIONS)):
        meaning = "relie, which is leaky with a slope of 0.01," if name == "relie" else name
        yield (
            f"it matches with the activation {meaning} in place of {own}",
            step.error(np.asarray(ops.activate(bare, name))),
        )
