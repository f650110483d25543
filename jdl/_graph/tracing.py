"""Turns any model into a plan."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jdl._backend import dispatch
from jdl._base.errors import JdlError
from jdl._graph.flattening import Flattener, on_host
from jdl._graph.fusion import fold_batch_norm
from jdl._graph.plan import Plan, Value, constant
from jdl._graph.recognition import recognise
from jdl._modules.wrapping import as_module

AnyModel = Callable[[jax.Array], Any]  # it returns any tree of arrays


def trace(model: AnyModel, shape: Sequence[int], dtype: jax.typing.DTypeLike = np.float32) -> Plan:
    """Returns the plan of a model in eval mode for this input, with its layers recognised and batch norm folded."""
    snapshot = model if isinstance(model, Snapshot) else Snapshot(model)
    with dispatch.plain_convolutions(True):
        return fold_batch_norm(recognise(snapshot.flatten(jax.ShapeDtypeStruct(shape, dtype))))


@functools.singledispatch
def compact(model: AnyModel) -> AnyModel:
    """Returns a model with the same results in eval mode. A kind that can then be smaller registers here."""
    return model


class Snapshot:
    """A model's structure and weights as they are now, in eval mode."""

    def __init__(self, model: AnyModel) -> None:
        module = nnx.clone(as_module(model))
        module.eval()
        self._graph, state = nnx.split(module)
        leaves, self._tree = jax.tree.flatten(state)
        if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
            raise JdlError("for_inference: call it outside jit and grad, as it needs the values of the weights")
        self._weights = [on_host(leaf) for leaf in leaves]

    def __call__(self, x: jax.Array) -> Any:
        return self._apply(list(map(jnp.asarray, self._weights)), x)

    def _apply(self, weights: list[jax.Array], x: jax.Array) -> Any:
        return nnx.merge(self._graph, jax.tree.unflatten(self._tree, weights), copy=True)(x)

    def flatten(self, x: jax.ShapeDtypeStruct) -> Plan:
        """Returns the plan for inputs like x, in which every node is still one of JAX's equations."""
        traced, result = jax.make_jaxpr(self._apply, return_shape=True)(self._weights, x)
        image = Value(x.shape, x.dtype)
        flattener = Flattener(keep_marks=True)
        outputs = flattener.inline(traced, [*map(constant, self._weights), image])
        return Plan(image, tuple(flattener.nodes), tuple(outputs), jax.tree.structure(result)).without_dead_nodes()
