"""Finds variables that a function can reach and NNX cannot."""

import contextlib
import dis
import functools
import inspect
import sys
from collections.abc import Iterator
from types import CodeType

import jax
from flax import nnx


def hidden_state(function: object) -> str | None:
    """Returns the name under which a function, or a plain callable object, holds a module that has variables."""
    if isinstance(function, nnx.Module):
        return None
    seen: dict[int, object] = {}

    def holds_variables(value: object) -> bool:
        if id(value) in seen:
            return False
        seen[id(value)] = value  # The reference keeps another object from reusing its id.
        if isinstance(value, nnx.Module | nnx.Variable | nnx.Rngs):
            return any(isinstance(node, nnx.Variable) for _, node in nnx.iter_graph(value))
        if (equinox := sys.modules.get("equinox")) and isinstance(value, equinox.Module):
            return any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value))
        return any(holds_variables(each) for _, each in _references(value))

    return next((name for name, value in _references(function) if holds_variables(value)), None)


def _references(value: object) -> Iterator[tuple[str, object]]:
    if isinstance(value, list | tuple | dict):
        yield from (("module", each) for each in (value.values() if isinstance(value, dict) else value))
    elif isinstance(value, functools.partial):
        yield from (("module", each) for each in (value.func, value.args, value.keywords))
    elif inspect.ismethod(value):
        yield "module", value.__self__
    elif inspect.isfunction(value):
        code = value.__code__
        for name, cell in zip(code.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # not assigned yet
                yield name, cell.cell_contents
        yield from zip(reversed(code.co_varnames[: code.co_argcount]), reversed(value.__defaults__ or ()), strict=False)
        yield from (value.__kwdefaults__ or {}).items()
        if not (value.__module__ or "").startswith(("jax.", "flax.", "jdl.")):
            yield from ((name, value.__globals__.get(name)) for name in _loaded_globals(code))
    elif callable(value) and not isinstance(value, type):
        yield from getattr(value, "__dict__", {}).items()


def _loaded_globals(code: CodeType) -> Iterator[str]:
    """`inspect.getclosurevars` would take `x.block` for a use of the global `block`, and miss inner functions."""
    yield from (each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _loaded_globals(constant)
