"""Training in less memory."""

from typing import Any

import jax
from flax import nnx

from jdl._modules.segments import call_in_segments
from jdl._modules.wrapping import LayerLike, as_trainable_module


class LowMemory(nnx.Module):
    """Wraps a block or a network so that its gradient stores a few narrow maps and recomputes the rest.

    Values, gradients and running statistics equal the ordinary ones. It costs about one more forward pass.

    Args:
        layer: a module, a function, or a list of them that run in turn. Its variables are shared, not copied.
        rngs: unused; `nnx.bridge.to_linen` passes it.

    Example:
        >>> model = jdl.nn.LowMemory(jdl.nn.ConvBlock(3, 8, 3, rngs=nnx.Rngs(0)))
        >>> gradient = nnx.jit(nnx.grad(lambda model, x: model(x).mean()))
        >>> gradient(model, jnp.ones((2, 4, 6, 3))).layer.kernel.shape
        (3, 3, 3, 8)
    """

    def __init__(self, layer: LayerLike, *, rngs: nnx.Rngs | None = None) -> None:
        self.layer = as_trainable_module(layer, "LowMemory")

    def __call__(self, *inputs: jax.Array) -> Any:
        graph, state = nnx.split(self.layer)

        def call(state: nnx.State, inputs: tuple[jax.Array, ...]) -> tuple[Any, nnx.State]:
            layer = nnx.merge(graph, state, copy=True)
            before = set(map(id, jax.tree.leaves(state)))
            result = layer(*inputs)
            return result, nnx.state(layer, lambda _, node: not before.issuperset(map(id, jax.tree.leaves(node))))

        result, changed = call_in_segments(call, state, inputs)
        nnx.update(self.layer, changed)
        return result
