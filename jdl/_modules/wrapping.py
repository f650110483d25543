"""Makes a module of anything callable, without hiding its state from NNX."""

import contextlib
import dis
import functools
import inspect
import sys
import warnings
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jdl._base.errors import JdlError, JdlWarning

AnyCallable = Callable[..., Any]
Path = AnyCallable | Sequence["Path"]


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
    """A callable that holds its arrays as a pytree, as an Equinox module does. Its float arrays are trained."""

    def __init__(self, tree: AnyCallable) -> None:
        leaves, self.structure = jax.tree.flatten(tree)
        self.arrays = nnx.List([_as_variable(leaf) for leaf in leaves if _is_array(leaf)])
        self.others = nnx.static(tuple(None if _is_array(leaf) else leaf for leaf in leaves))  # None is never a leaf
        self.deterministic = False  # `eval()` sets this

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        arrays = (variable.get_value() for variable in self.arrays)
        tree = jax.tree.unflatten(self.structure, [next(arrays) if leaf is None else leaf for leaf in self.others])
        if self.deterministic and (equinox := sys.modules.get("equinox")) and isinstance(tree, equinox.Module):
            tree = equinox.nn.inference_mode(tree)
        return tree(*inputs, **options)


def _is_array(value: object) -> bool:
    return isinstance(value, jax.Array | np.ndarray)


def _as_variable(array: jax.Array) -> nnx.Variable:
    return (nnx.Param if jnp.issubdtype(array.dtype, jnp.inexact) else nnx.Variable)(array)


def as_module(path: Path) -> Any:
    """Makes a module of any callable, or of a list of callables that run in turn."""
    if isinstance(path, nnx.Module):
        return path
    if isinstance(path, list | tuple):
        return nnx.Sequential(*map(as_module, path)) if path else Function(_identity)
    if not callable(path) or isinstance(path, type):
        raise JdlError(f"a layer must be a function, a module instance or a list of them, not {path!r}")
    if inspect.ismethod(path) and _holds_state(path.__self__):
        return Partial(path.__func__, [path.__self__], {})
    if isinstance(path, functools.partial) and any(map(_holds_state, [path.func, *path.args, *path.keywords.values()])):
        return Partial(path.func, path.args, path.keywords)
    return Function(path) if jax.tree_util.all_leaves([path]) else Pytree(path)


def as_trainable_module(path: Path, where: str) -> Any:
    """Calls `as_module`, and warns of state that a function closes over, whose gradient would silently be zero."""
    module = as_module(path)
    for _, node in nnx.iter_graph(module):
        functions = node.layers if isinstance(node, nnx.Sequential) else [getattr(node, "function", None)]
        for name in (name for function in functions for name in _hidden_state(function)):
            warnings.warn(
                f"{where}: a function closes over {name!r}, whose variables NNX will neither train nor save. "
                f"Pass the module itself, a list such as [{name}, function], or functools.partial(function, {name})",
                JdlWarning,
                stacklevel=3,
            )
    return module


def variables_of(module: Any) -> dict[Any, nnx.Variable]:
    """Returns the module's variables by their paths."""
    return {path: node for path, node in nnx.iter_graph(module) if isinstance(node, nnx.Variable)}


def _hidden_state(function: object) -> list[str]:
    if not inspect.isfunction(function):
        return []
    code = function.__code__
    named = {name: function.__globals__.get(name) for name in _loaded_globals(code)}
    named |= {name: parameter.default for name, parameter in inspect.signature(function).parameters.items()}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not assigned yet
            named[name] = cell.cell_contents
    return [name for name, value in named.items() if _holds_state(value) and variables_of(value)]


def _loaded_globals(code: CodeType) -> set[str]:
    return {each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"}


def _holds_state(value: object) -> bool:
    return isinstance(value, nnx.Module | nnx.Variable | nnx.Rngs)


def _visible(value: Any) -> Any:
    return value if nnx.is_data(value) else nnx.static(value)


def _identity(x: jax.Array) -> jax.Array:
    return x
