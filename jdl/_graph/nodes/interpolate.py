"""One axis of a bilinear resize: each row or column is a weighted sum of two gathered ones."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jdl._graph.nodes.upsample import gathered_axis
from jdl._graph.op import Answer, Match, MatchSite, NativeCall, Node, Op, Value
from jdl_kernels import cpu


@dataclasses.dataclass(frozen=True, eq=False)
class Interpolate(Op):
    axis: int  # 1 for rows, and 2 for columns
    pixels: np.ndarray  # [2, length]
    weights: np.ndarray

    precedence = 1  # Its last equation is also a plain sum.

    @classmethod
    def match(cls, site: MatchSite) -> Answer:
        first, second = (_term(site, value) for value in site.inputs) if site.op.name == "add" else (None, None)
        if first is None or second is None or first[:2] != second[:2]:
            return None
        x, axis, *_ = first
        if axis not in site.order[1:3]:
            return None
        pixels, weights = map(np.stack, zip(first[2:], second[2:], strict=True))
        return Match(cls(site.order.index(axis), pixels, weights), (x,), site.order)

    def __call__(self, x: jax.Array, *_: jax.Array) -> jax.Array:
        weights = np.expand_dims(self.weights, tuple({1, 2, 3, 4} - {self.axis + 1})).astype(x.dtype)
        first, second = (jnp.take(x, pixels, self.axis, mode="clip") for pixels in self.pixels)
        return first * weights[0] + second * weights[1]

    def lower(self, call: NativeCall, node: Node) -> cpu.Tensor:
        x = call.read(node.inputs[0])
        shape = (*x.shape[: self.axis], self.pixels.shape[1], *x.shape[self.axis + 1 :])
        layer = cpu.StepSpec("interpolate", x.shape, shape, (2, 1) if self.axis == 1 else (1, 2))
        return call.step(layer, x, kernel=call.table(self.pixels.T, np.int32), scales=call.table(self.weights.T))

    def __str__(self) -> str:
        return f"interpolate {'rows' if self.axis == 1 else 'columns'}"


def _term(site: MatchSite, value: Value) -> tuple[Value, int, np.ndarray, np.ndarray] | None:
    """If the value is gather(x, pixels) * weights along one axis, returns x, the axis, the pixels and the weights."""
    product = site.maker(value)
    gather = product.before("gather") if product and product.op.name == "mul" else None
    if product is None or gather is None or (axis := gathered_axis(gather)) is None:
        return None
    x, pixels = gather.inputs
    weights = product.inputs[1]
    along_axis = tuple(size if other == axis else 1 for other, size in enumerate(site.output.shape))
    if weights.constant is None or weights.shape != along_axis or gather.output.shape != site.output.shape:
        return None
    in_range = pixels.constant.min() >= 0 and pixels.constant.max() < x.shape[axis]
    return (x, axis, pixels.constant.ravel(), weights.constant.ravel()) if in_range else None
