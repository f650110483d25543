"""Builds a cfg's layers in turn. Tracing each gives its shape and its cost, so neither is written down twice."""

import dataclasses
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from jdl._backend import dispatch
from jdl._backend.equations import flops
from jdl._base import checks
from jdl._base.errors import CfgError, JdlError, ShapeError
from jdl._modules.layers import Shape
from jdl._modules.wrapping import as_trainable_module
from jdl.darknet._config import CfgLayer, Config, blame
from jdl.darknet._section import Site
from jdl.darknet.sections import BUILT_IN

_DIVISIBLE_SIDE = 2**7 * 3 * 5  # the strides of real networks divide this


class Built(NamedTuple):
    module: nnx.Module
    shape: Shape  # (height, width, channels) of its output
    flops: int


class _OneKey(nnx.RngStream):
    def __call__(self) -> jax.Array:
        return self.key[...]


def rngs_for_shapes() -> nnx.Rngs:
    """Returns keys for a build that is only traced. Counting real keys would take a third of its time."""
    rngs = nnx.Rngs(0)
    rngs.default = _OneKey(0, tag="default")  # type: ignore[attr-defined]
    return rngs


def build_layers(config: Config, rngs: nnx.Rngs) -> list[Built]:
    with blame(config.net_block.line, CfgError):
        checks.image_shape("the input", config.net.shape)
    try:
        return list(_built_in_turn(config, rngs))
    except ShapeError as error:
        raise CfgError(f"{error}{size_advice(config, config.net.shape[:2])}") from None


def _built_in_turn(config: Config, rngs: nnx.Rngs) -> Iterator[Built]:
    modules: list[nnx.Module] = []
    shapes: dict[int, Shape] = {-1: config.net.shape}
    traced: dict[object, tuple[Shape, int]] = {}
    for layer in config.layers:
        inputs = tuple(shapes[source] for source in layer.sources)
        # A user's section may depend on its place too.
        key = (layer.section, inputs) if type(layer.section) in BUILT_IN.values() else layer.number
        with blame(layer, CfgError):
            modules.append(build_layer(config, layer, shapes, modules, rngs))
        if key not in traced:
            with blame(layer):
                traced[key] = _trace(modules[-1], inputs)
        shapes[layer.number] = traced[key][0]
        yield Built(modules[-1], *traced[key])


def build_layer(
    config: Config, layer: CfgLayer, shapes: Mapping[int, Shape], earlier: Sequence[nnx.Module], rngs: nnx.Rngs
) -> nnx.Module:
    site = Site(layer.number, tuple(shapes[source] for source in layer.sources), config.dialect, tuple(earlier))
    module = as_trainable_module(layer.section.build(site, rngs), str(layer))
    module.eval()
    return module


def _trace(module: nnx.Module, shapes: Sequence[Shape]) -> tuple[Shape, int]:
    inputs = [jax.ShapeDtypeStruct((1, *shape), jnp.float32) for shape in shapes]
    with dispatch.plain_convolutions(True):
        traced, output = jax.make_jaxpr(lambda *xs: nnx.clone(module)(*xs), return_shape=True)(*inputs)
    if not isinstance(output, jax.ShapeDtypeStruct) or output.ndim != 4 or output.shape[0] != 1:
        raise CfgError(f"a layer must return one NHWC array, not {output}")
    try:
        checks.image_shape("its output", output.shape[1:])
    except JdlError as error:
        raise CfgError(str(error)) from None
    return output.shape[1:], flops(traced.eqns)


def size_advice(config: Config, size: Sequence[int]) -> str:
    """The nearest sizes that the network's strides divide; nothing if they divide this one, or would not help."""
    if not all(isinstance(side, int) for side in size):  # symbolic
        return ""
    net = dataclasses.replace(config.net, height=_DIVISIBLE_SIDE, width=_DIVISIBLE_SIDE)
    shapes: list[tuple[int, ...]] = []

    def probe() -> None:
        shapes.extend(built.shape for built in _built_in_turn(dataclasses.replace(config, net=net), rngs_for_shapes()))

    try:
        with warnings.catch_warnings(action="ignore"):
            jax.eval_shape(probe)
    except JdlError:
        return ""
    strides = [
        math.lcm(*(_DIVISIBLE_SIDE // side for side in sides if side > 1 and _DIVISIBLE_SIDE % side == 0))
        for sides in list(zip(*shapes, strict=True))[:2]
    ]
    pairs = list(zip(size, strides, strict=True))
    if not any(side % stride for side, stride in pairs):
        return ""
    sizes = ([max(1, whole(side / stride)) * stride for side, stride in pairs] for whole in (math.floor, math.ceil))
    choices = " or ".join(dict.fromkeys(f"{height}x{width}" for height, width in sizes))
    multiples = " and ".join(map(str, dict.fromkeys(strides)))
    return f". The input's height and width, {size[0]}x{size[1]}, should be multiples of {multiples}: try {choices}"
