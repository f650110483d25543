"""An activation, by jdl's name for it or spelled out in JAX."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import nn

from jdl import ops
from jdl._backend.activations import FUNCTIONS
from jdl._backend.marks import mark_of
from jdl._graph.formulas import Formula
from jdl._graph.nodes.gelu import Gelu
from jdl._graph.op import Answer, Match, MatchSite, NativeCall, Node, Op, Translation, Value
from jdl._graph.plan import NHWC
from jdl_kernels import cpu

# The installed JAX traces these, so they follow it when it changes how a function is written.
_SPELLINGS: dict[str, list[Callable[[jax.Array], jax.Array]]] = {
    "relu6": [nn.relu6],
    "relu": [nn.relu],
    "leaky": [
        lambda x: nn.leaky_relu(x, 0.1),
        lambda x: jnp.where(x > 0, x, 0.1 * x),
        lambda x: jnp.maximum(x, 0.1 * x),
    ],
    "relie": [nn.leaky_relu, lambda x: jnp.where(x > 0, x, 0.01 * x), lambda x: jnp.maximum(x, 0.01 * x)],
    "logistic": [nn.sigmoid, lambda x: 1 / (1 + jnp.exp(-x))],
    "swish": [nn.silu, lambda x: x * nn.sigmoid(x), lambda x: x / (1 + jnp.exp(-x))],
    "mish": [nn.mish, lambda x: x * jnp.tanh(nn.softplus(x))],
    "hard_swish": [nn.hard_swish, lambda x: x * nn.relu6(x + 3) / 6],
    "hard_sigmoid": [nn.hard_sigmoid],
}
_EXACT = ("relu", "relu6")  # In 16 bits the others round differently from jdl's, which compute in float32.

_IN_ONNX: dict[str, Callable[[Translation, str], str]] = {
    "linear": lambda graph, x: x,
    "leaky": lambda graph, x: graph.add("LeakyRelu", x, alpha=0.1),
    "relie": lambda graph, x: graph.add("LeakyRelu", x, alpha=0.01),
    "relu": lambda graph, x: graph.add("Relu", x),
    "relu6": lambda graph, x: graph.add("Clip", x, np.float32(0), np.float32(6)),
    "elu": lambda graph, x: graph.add("Elu", x),
    "mish": lambda graph, x: graph.add("Mul", x, graph.add("Tanh", graph.add("Softplus", x))),  # runtimes fuse this
}


@functools.cache
def _formulas() -> list[tuple[str, Formula]]:
    return [(name, Formula(function)) for name, functions in _SPELLINGS.items() for function in functions]


@dataclasses.dataclass(frozen=True)
class Activate(Op):
    name: str

    on_arrays = True

    @classmethod
    def match(cls, site: MatchSite) -> Answer:
        if (name := mark_of(site.op.equation) or "") in FUNCTIONS and len(site.inputs) == 1:
            return site.marked(cls(name), NHWC if name.startswith("normalize_channels") else site.order)
        reason = None
        for name, formula in _formulas():
            if (found := formula.find(site)) is None:
                continue
            if site.output.dtype != np.float32 and name not in _EXACT:
                reason = reason or f"{name} is recognised only in float32"
            elif not found.same_constants:
                reason = reason or f"it has the form of {name}, with other constants"
            elif found.shared:
                reason = f"it ends a {name}, but another op reads a value from inside that"
            else:
                return Match(cls(name), (found.x,), site.wiring.orders.get(found.x, NHWC))
        return reason

    def __call__(self, x: jax.Array, *_: jax.Array) -> jax.Array:
        return ops.activate(x, self.name)

    def why_not_native(self, x: Value) -> str | None:
        return super().why_not_native(x) if self.name in (*cpu.ACTIVATIONS, "gelu") else "it has no CPU kernel"

    def lower(self, call: NativeCall, node: Node) -> cpu.Tensor | cpu.Array:
        if self.name == "gelu":  # Darknet's is the one with tanh. No convolution absorbs it.
            return Gelu(approximate=True).lower(call, node)
        if not call.are_maps(node.inputs):
            return call.activated(call.array(node.inputs[0]))._replace(activation=self.name)
        x = call.read(node.inputs[0])
        if self.name == "relu":  # In this form, the convolution before it can apply it after a residual.
            return call.rectify(x, call.table(np.zeros(x.channels)))
        return call.elementwise(x, self.name)

    def to_onnx(self, graph: Translation, node: Node) -> None:
        if self.name not in _IN_ONNX:
            return super().to_onnx(graph, node)
        order = graph.order_of(node.inputs[0])
        return graph.set(node.outputs[0], _IN_ONNX[self.name](graph, graph.get(node.inputs[0], order)), order)

    def __str__(self) -> str:
        return self.name
