"""Repeats each pixel: `ops.upsample`, `jnp.repeat`, and nearest `jax.image.resize` by a whole factor."""

import dataclasses
import itertools
import math

import jax
import numpy as np

from jdl import ops
from jdl._graph.op import Answer, Match, MatchSite, NativeCall, Node, Op, Translation, Value
from jdl._graph.plan import NCHW, NHWC, Order, permuted
from jdl_kernels import cpu
from jdl_kernels.geometry import Shape


@dataclasses.dataclass(frozen=True)
class Upsample(Op):
    factors: Shape

    @classmethod
    def match(cls, site: MatchSite) -> Answer:
        if site.mark == "upsample":
            return site.marked(cls(_factors(site.inputs[0], site.output, NHWC)[1:3]))
        first = _repeats_from(site)
        if first is None:
            return "it does not repeat each pixel a whole number of times" if site.op.name == "gather" else None
        # JAX repeats one axis at a time.
        while (before := first.before("gather", "reshape")) and (earlier := _repeats_from(before)):
            first = earlier
        images, rows, columns, channels = _factors(first.inputs[0], site.output, first.order)
        if (images, channels) != (1, 1):
            return "it repeats images or channels"
        return Match(cls((rows, columns)), first.inputs[:1], first.order)

    def __call__(self, x: jax.Array, *_: jax.Array) -> jax.Array:
        return ops.upsample(x, self.factors)

    def lower(self, call: NativeCall, node: Node) -> cpu.Tensor:
        return call.upsample(call.read(node.inputs[0]), self.factors)

    def to_onnx(self, graph: Translation, node: Node) -> None:
        scales = np.array([1, 1, *self.factors], np.float32)
        options = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        graph.set(node.outputs[0], graph.add("Resize", graph.get(node.inputs[0], NCHW), "", scales, **options), NCHW)

    def __str__(self) -> str:
        return "upsample {}x{}".format(*self.factors)


def _factors(x: Value, y: Value, order: Order) -> Shape:
    return tuple(max(1, y.shape[axis] // x.shape[axis]) for axis in order)


def _repeats_from(site: MatchSite) -> MatchSite | None:
    """If the site's output repeats each cell of a map in place, returns the equation that reads that map."""
    if site.op.name == "gather":
        return site if _gathers_repeats(site) else None
    first = site.before("broadcast_in_dim") if site.op.name == "reshape" and not site.params["dimensions"] else None
    if first is None:
        return None
    blocks = first.output.shape
    axes = first.params["broadcast_dimensions"]
    while earlier := first.before("broadcast_in_dim"):
        first = earlier
        axes = permuted(axes, first.params["broadcast_dimensions"])
    if len(axes) != 4 or list(axes) != sorted(axes) or permuted(blocks, axes) != first.inputs[0].shape:
        return None
    # Each axis of the map must be merged with the new axes that follow it. Merging those before it would tile.
    merged = tuple(math.prod(blocks[start:end]) for start, end in itertools.pairwise([*axes, len(blocks)]))
    return first if merged == site.output.shape else None


def _gathers_repeats(site: MatchSite) -> bool:
    if (axis := gathered_axis(site)) is None:
        return False
    x, indices = site.inputs
    return np.array_equal(indices.constant[:, 0], np.arange(x.shape[axis]).repeat(indices.shape[0] // x.shape[axis]))


def gathered_axis(site: MatchSite) -> int | None:
    """If a gather takes whole slices of a map at fixed places along one axis, returns that axis."""
    x, indices = site.inputs
    numbers = site.params["dimension_numbers"]
    if indices.constant is None or len(x.shape) != 4 or len(indices.shape) != 2 or len(numbers.start_index_map) != 1:
        return None
    [axis] = numbers.start_index_map
    others = tuple(other for other in range(4) if other != axis)
    along_one_axis = numbers == jax.lax.GatherDimensionNumbers(others, (axis,), (axis,))
    whole = permuted(site.params["slice_sizes"], others) == permuted(x.shape, others)
    return axis if along_one_axis and whole else None
