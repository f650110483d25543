"""Names that `for_inference` finds in a traced model, for ops that are more than one primitive."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from jdl._backend.jax_internals import JIT

_PREFIX = "jdl."  # not an identifier, so no user's function is mistaken for one of these


def marked(name: str, function: Callable[..., jax.Array], **jit_options: Any) -> Callable[..., jax.Array]:
    def call(*args: object) -> jax.Array:
        return function(*args)

    call.__name__ = call.__qualname__ = _PREFIX + name
    return jax.jit(call, **jit_options)


def mark_of(equation: JaxprEqn) -> str | None:
    """The name that `marked` gave the function that this equation calls, if any."""
    name = equation.params["name"] if equation.primitive.name == JIT else ""
    return name.removeprefix(_PREFIX) if name.startswith(_PREFIX) else None
