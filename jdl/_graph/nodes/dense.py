"""A matrix product with fixed weights, on an array of any rank."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jdl import ops
from jdl._graph.nodes.conv import Conv
from jdl._graph.op import Answer, Match, MatchSite, NativeCall, Node, Op, Value, WeightCache
from jdl_kernels import cpu

LARGE_PRODUCT = 1 << 18  # multiplications, above which a product is worth a native call of its own


class Dense(Conv):
    """It is a 1x1 convolution of the rows, so it absorbs its bias, its activation and a residual as one does."""

    on_maps = False
    on_arrays = True

    @classmethod
    def match(cls, site: MatchSite) -> Answer:
        if site.op.name != "dot_general":
            return None
        x, weights = site.inputs
        (inner, of_weights), (batch, _) = site.params["dimension_numbers"]
        if weights.constant is None or len(weights.shape) != 2 or batch or tuple(inner) != (len(x.shape) - 1,):
            return None
        kernel = np.moveaxis(weights.constant, of_weights[0], 0)[None, None]
        filters = kernel.shape[3]
        return Match(cls(kernel, np.ones(filters), np.zeros(filters), cpu.POINTWISE, site.params["precision"]), (x,))

    def __call__(self, x: jax.Array, *residual: jax.Array) -> jax.Array:
        y = jnp.tensordot(x, self.folded_kernel()[0, 0], 1, precision=self.precision)
        y = ops.activate(y + np.expand_dims(self.bias.astype(np.float32), tuple(range(y.ndim - 1))), self.activation)
        return sum(residual, y)

    def why_not_native(self, x: Value) -> str | None:
        return Op.why_not_native(self, x)

    def is_worth_a_call(self, node: Node) -> bool:
        return math.prod(node.inputs[0].shape) * len(self.bias) >= LARGE_PRODUCT

    def lower(self, call: NativeCall, node: Node) -> cpu.Array:
        y = self.append_to(call, *(call.rows(call.array(value)) for value in node.inputs))
        return call.reshape(y.as_array(), node.outputs[0].shape)

    def lower_alone(self, node: Node, implementation: str | None, weights: WeightCache) -> Node:
        return node

    def __str__(self) -> str:
        return super().__str__().replace("conv 1x1", "dense")
