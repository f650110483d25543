"""Names that `for_inference` finds in a traced model, for ops that are more than one primitive."""

from collections.abc import Callable
from typing import Any

import jax

PREFIX = "jdl."  # not an identifier, so no user's function is mistaken for one of these


def marked(name: str, function: Callable[..., jax.Array], **jit_options: Any) -> Callable[..., jax.Array]:
    def call(*args: Any) -> jax.Array:
        return function(*args)

    call.__name__ = call.__qualname__ = PREFIX + name
    return jax.jit(call, **jit_options)
