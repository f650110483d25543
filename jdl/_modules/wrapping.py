"""Makes a module of anything callable, without hiding its state from NNX."""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jdl._base.errors import JdlError
from jdl._modules.closures import hidden_state
from jdl._modules.protocols import RunningNorm

AnyCallable = Callable[..., Any]
LayerLike = AnyCallable | Sequence["LayerLike"]  # The layers of a list run in turn.


class Function(nnx.Module):
    def __init__(self, function: AnyCallable) -> None:
        self.function = nnx.static(function)

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        return self.function(*inputs, **options)


class Partial(nnx.Module):
    """A method or a `functools.partial` whose arguments hold state."""

    def __init__(self, function: AnyCallable, args: Sequence[Any], keywords: dict[str, Any]) -> None:
        self.function = as_module(function)
        self.args = nnx.List(map(_visible, args))
        self.keywords = nnx.Dict({name: _visible(value) for name, value in keywords.items()})

    def __call__(self, *inputs: jax.Array) -> Any:
        return self.function(*self.args, *inputs, **self.keywords)


class Pytree(nnx.Module):
    """A callable that holds its arrays as a pytree, as an Equinox module does. Its float arrays are trained.

    NNX modules in it become submodules, and so keep their kinds of variables and their modes.
    """

    def __init__(self, tree: AnyCallable) -> None:
        leaves, self.structure = jax.tree.flatten(tree, lambda node: isinstance(node, nnx.Module))
        arrays: list[nnx.Variable] = []  # includes the submodules' variables, since stored files name them by index
        sources: list[tuple[str, Any]] = []
        modules: list[nnx.Module] = []
        for leaf in leaves:
            if isinstance(leaf, nnx.Module):
                _require_statistics(leaf, type(tree).__name__)
                sources.append(("modules", len(modules)))
                modules.append(leaf)
                arrays += filter(_is_variable, jax.tree.leaves(leaf, _is_variable))
            elif _is_array(leaf):
                sources.append(("arrays", len(arrays)))
                arrays.append(_as_variable(leaf))
            else:
                sources.append(("", leaf))
        self.arrays = nnx.List(arrays)
        self.modules = nnx.List(modules)
        self.sources = nnx.static(tuple(sources))
        self.deterministic = False  # `eval()` sets this

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        def leaf(source: str, value: Any) -> Any:
            if source == "arrays":
                return self.arrays[value].get_value()
            return self.modules[value] if source == "modules" else value

        tree = jax.tree.unflatten(self.structure, [leaf(*each) for each in self.sources])
        if (equinox := sys.modules.get("equinox")) and isinstance(tree, equinox.Module):
            tree = equinox.nn.inference_mode(tree) if self.deterministic else tree
            nodes = jax.tree.leaves(tree, lambda node: isinstance(node, equinox.nn.BatchNorm))
            if any(isinstance(node, equinox.nn.BatchNorm) and not node.inference for node in nodes):
                raise JdlError(
                    f"{type(tree).__name__}: equinox.nn.BatchNorm returns its statistics in a State, which jdl cannot "
                    "carry from step to step. Use jdl.nn.BatchNorm in its place, or call eval()"
                )
        return tree(*inputs, **options)


def _require_statistics(module: nnx.Module, owner: str) -> None:
    """JAX's transforms copy a pytree, so a loop that keeps only the gradients loses batch norm's updates."""
    for _, node in nnx.iter_graph(module):
        if not isinstance(node, RunningNorm) or node.use_running_average or not isinstance(node.bias, nnx.Param):
            continue
        bias, mean = node.bias[...], node.mean[...]
        if not isinstance(bias, jax.core.Tracer) and np.asarray(bias).any() and not np.asarray(mean).any():
            raise JdlError(
                f"{owner}: a batch norm in it was trained, but has no running statistics. Return the model from "
                "your loss, with has_aux=True, and apply the updates to that copy"
            )


def _is_variable(value: object) -> bool:
    return isinstance(value, nnx.Variable)


def _is_array(value: object) -> bool:
    return isinstance(value, jax.Array | np.ndarray)


def _as_variable(array: jax.Array) -> nnx.Variable:
    return (nnx.Param if jnp.issubdtype(array.dtype, jnp.inexact) else nnx.Variable)(array)


def as_module(layer: LayerLike) -> Any:
    """Makes a module of any callable, or of a list of callables that run in turn."""
    if isinstance(layer, nnx.Module):
        return layer
    if isinstance(layer, list | tuple):
        return nnx.Sequential(*map(as_module, layer)) if layer else Function(_identity)
    if not callable(layer) or isinstance(layer, type):
        raise JdlError(f"a layer must be a function, a module instance or a list of them, not {layer!r}")
    if inspect.ismethod(layer) and _holds_state(layer.__self__):
        return Partial(layer.__func__, [layer.__self__], {})
    if isinstance(layer, functools.partial) and any(
        map(_holds_state, [layer.func, *layer.args, *layer.keywords.values()])
    ):
        return Partial(layer.func, layer.args, layer.keywords)
    return Function(layer) if jax.tree_util.all_leaves([layer]) else Pytree(layer)


def as_trainable_module(layer: LayerLike, where: str) -> Any:
    """Calls `as_module`, and refuses state that a function closes over, whose gradient would silently be zero."""
    module = as_module(layer)
    for _, node in nnx.iter_graph(module):
        if not isinstance(node, nnx.Sequential | Function):
            continue
        functions = node.layers if isinstance(node, nnx.Sequential) else [node.function]
        for name in filter(None, map(hidden_state, functions)):
            raise JdlError(
                f"{where}: a function closes over {name!r}, whose variables NNX could neither train nor save. "
                f"Pass the module itself, a list such as [{name}, function], or functools.partial(function, {name})"
            )
    return module


def variables_of(module: object) -> dict[Any, nnx.Variable]:
    """Returns the module's variables by their paths."""
    return {path: node for path, node in nnx.iter_graph(module) if isinstance(node, nnx.Variable)}


def _holds_state(value: object) -> bool:
    return isinstance(value, nnx.Module | nnx.Variable | nnx.Rngs)


def _visible(value: object) -> object:
    return value if nnx.is_data(value) else nnx.static(value)


def _identity(x: jax.Array) -> jax.Array:
    return x
