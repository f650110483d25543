"""[route], [shortcut], [sam] and [scale_channels]: the layers with several sources."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx

from jdl import ops
from jdl._base.errors import CfgError, ShapeError
from jdl.darknet._section import LINEAR, ActivationName, Section, Site, Weight, key
from jdl.darknet.sections.stateless import Stateless


@dataclasses.dataclass(frozen=True)
class Route(Stateless):
    layers: tuple[int, ...]
    groups: int = key(1, minimum=1, dialect="alexeyab")
    group_id: int = key(0, minimum=0, dialect="alexeyab")

    def sources(self) -> tuple[int, ...]:
        return self.layers

    def check(self, site: Site) -> None:
        if self.group_id >= self.groups:
            raise CfgError(f"group_id={self.group_id} must be below groups={self.groups}")
        for _, _, channels in site.shapes:
            if channels % self.groups:
                raise CfgError(f"groups={self.groups} does not divide a source's {channels} channels")

    def apply(self, inputs: tuple[jax.Array, ...], dialect: str) -> jax.Array:
        if len({x.shape[1:3] for x in inputs}) > 1:
            raise _unequal_sizes(inputs)
        widths = [x.shape[3] // self.groups for x in inputs]
        return ops.concat(
            *(x[..., n * self.group_id : n * (self.group_id + 1)] for x, n in zip(inputs, widths, strict=True))
        )


def _unequal_sizes(inputs: tuple[jax.Array, ...], cure: str = "") -> ShapeError:
    sizes = " and ".join(f"{x.shape[1]}x{x.shape[2]}" for x in inputs)
    return ShapeError(f"its sources must have the same height and width, but are {sizes}{cure}")


@dataclasses.dataclass(frozen=True)
class Shortcut(Section):
    from_: tuple[int, ...]
    activation: ActivationName = LINEAR
    weights_type: Literal["none", "per_feature", "per_layer", "per_channel"] = key("none", dialect="alexeyab")
    weights_normalization: Literal["none", "relu", "avg_relu", "softmax"] = key("none", dialect="alexeyab")
    alpha: float = key(1.0, dialect="pjreddie")
    beta: float = key(1.0, dialect="pjreddie")

    def sources(self) -> tuple[int, ...]:
        return (-1, *self.from_)

    def build(self, site: Site, rngs: nnx.Rngs) -> "ShortcutSum":
        if site.dialect == "pjreddie" and len(self.from_) > 1:
            raise CfgError("only alexeyab's Darknet reads several sources; use dialect='alexeyab' (--dialect alexeyab)")
        if self.weights_type != "none" and self.weights_normalization == "none":
            raise CfgError("weights_type needs weights_normalization=relu or softmax")
        return ShortcutSum(self, site)

    def weights(self, module: "ShortcutSum") -> list[Weight]:
        return [] if module.weights is None else [Weight("weights", module.weights)]


class ShortcutSum(nnx.Module):
    """The previous layer plus its sources, on the leading channels that they have in common."""

    def __init__(self, section: Shortcut, site: Site) -> None:
        self.section = section
        self.dialect = site.dialect
        shape = (len(site.shapes), site.channels) if section.weights_type == "per_channel" else (len(site.shapes),)
        self.weights = None if section.weights_type == "none" else nnx.Param(jnp.ones(shape, jnp.float32))
        # A size that only this call's input makes unequal is a mistake, even in pjreddie's Darknet.
        self.resamples = site.dialect == "pjreddie" and site.shapes[0][:2] != site.shapes[-1][:2]

    def __call__(self, *inputs: jax.Array) -> jax.Array:
        previous = inputs[0]
        section = self.section
        if len({x.shape[1:3] for x in inputs}) > 1 and not self.resamples:
            cure = "; only pjreddie's Darknet allows that: use dialect='pjreddie' (--dialect pjreddie)"
            raise _unequal_sizes(inputs, cure if self.dialect == "alexeyab" else "")
        if self.resamples or (section.alpha, section.beta) != (1, 1):
            total = _strided_sum(previous, inputs[1], section.alpha, section.beta)
        else:
            total = ops.merge_sum(*(_fit_channels(x, previous.shape[3]) for x in inputs), weights=self._factors())
        return ops.activate(total, section.activation)

    def _factors(self) -> jax.Array | None:
        if self.weights is None:
            return None
        weights = self.weights[...]
        softmax = self.section.weights_normalization == "softmax"
        shares = jnp.exp(weights - weights.max(0, keepdims=True)) if softmax else jnp.maximum(weights, 0.001)
        return shares / (shares.sum(0, keepdims=True) + 1e-4)


def _fit_channels(x: jax.Array, channels: int) -> jax.Array:
    return x[..., :channels] if x.shape[3] >= channels else jnp.pad(x, [(0, 0)] * 3 + [(0, channels - x.shape[3])])


def _strided_sum(previous: jax.Array, source: jax.Array, alpha: float, beta: float) -> jax.Array:
    """pjreddie's shortcut: the larger map takes part with every n-th pixel, and the rest is left as it is."""
    _, height, width, channels = map(min, previous.shape, source.shape)
    up = previous.shape[2] // width
    down = source.shape[2] // width
    if (up, down) != (previous.shape[1] // height, source.shape[1] // height):
        raise _unequal_sizes((previous, source), ", and not by one ratio")
    taken = jax.lax.slice(
        source, (0,) * 4, (source.shape[0], height * down, width * down, channels), (1, down, down, 1)
    )
    gaps = (0, up - 1, up - 1, 0)
    spread = [
        (0, full - n - (n - 1) * gap, gap) for full, n, gap in zip(previous.shape, taken.shape, gaps, strict=True)
    ]
    if alpha != 1:
        factors = jnp.full((1, *taken.shape[1:]), alpha, previous.dtype)
        previous = previous * jax.lax.pad(factors, jnp.ones((), previous.dtype), spread)
    return previous + jax.lax.pad(taken if beta == 1 else beta * taken, jnp.zeros((), taken.dtype), spread)


@dataclasses.dataclass(frozen=True)
class Sam(Stateless):
    from_: int
    activation: ActivationName = LINEAR

    def sources(self) -> tuple[int, ...]:
        return (-1, self.from_)

    def gate_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape

    def apply(self, inputs: tuple[jax.Array, ...], dialect: str) -> jax.Array:
        gate, x = inputs
        if gate.shape[1:] != (needed := self.gate_shape(x.shape[1:])):
            raise ShapeError(
                f"to scale a source of {x.shape[1:]}, the previous layer must be {needed}, not {gate.shape[1:]}"
            )
        return ops.activate(gate * x, self.activation)


@dataclasses.dataclass(frozen=True)
class ScaleChannels(Sam):
    scale_wh: bool = False

    def gate_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:2], 1) if self.scale_wh else (1, 1, shape[2])
