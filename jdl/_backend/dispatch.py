"""Picks the implementation of an op. A named one runs or raises; None takes the fastest that can run."""

import functools
import os
import warnings
from collections.abc import Callable, Hashable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jdl._backend import jax_internals
from jdl._backend.forks import refuse_after_fork
from jdl._base import checks
from jdl._base.errors import JdlError, JdlWarning
from jdl_kernels import cpu

IMPLEMENTATIONS = ("xla", "native", "pallas")

# While true, XLA's convolutions keep the form that `for_inference` recognises, also on a CPU.
plain_convolutions = jax.make_user_context(False)


def default_platform() -> str:
    device = jax.default_device.value
    return jax.default_backend() if device is None else str(getattr(device, "platform", device))


def choose(op: str, implementation: str | None, *, not_native: str | None) -> str:
    """Returns the named implementation, or else "native" or "xla". Pallas is chosen for each layer, in pallas.py.

    `not_native` says why the CPU kernels cannot run this call, or is None if they can.
    """
    refuse_after_fork(op)
    if implementation is not None:
        checks.choice(op, "implementation", implementation, IMPLEMENTATIONS)
    if default_platform() != "cpu":
        not_native = f"the CPU kernels do not run on {default_platform()}"
    elif implementation is None and cpu.unavailable():
        _warn_of_slow_path()
    if implementation == "native" and not_native:
        raise JdlError(f"{op}: implementation='native' cannot run: {not_native}")
    return implementation or ("xla" if not_native else "native")


def must_be_portable(context: mlir.LoweringRuleContext) -> bool:
    """XLA can split only its own ops over devices, and an exported program must run without jdl."""
    return jax_internals.device_count(context) > 1 or jax_internals.is_for_export(context)


def eager_rule(primitive: Primitive, *parameters: str) -> Callable[..., object]:
    """Runs a primitive outside jit by compiling it alone."""
    compiled = jax.jit(lambda *arrays, **values: primitive.bind(*arrays, **values), static_argnames=parameters)

    def rule(*arrays: jax.Array, **values: Hashable) -> object:
        # Each of these would run the primitive eagerly again, without end.
        with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
            return compiled(*arrays, **values)

    return rule


def register_lowerings(primitive: Primitive, rule: Callable[..., Sequence[mlir.ir.Value]]) -> None:
    """The rule's first argument is the platform: "cpu", "cuda", "tpu" or "other"."""
    for platform in (None, "cpu", "cuda", "tpu"):
        mlir.register_lowering(primitive, functools.partial(rule, platform or "other"), platform=platform)


def batch(
    bind: Callable[..., jax.Array], images: Sequence[int], operands: Sequence[jax.Array], axes: Sequence[int | None]
) -> tuple[jax.Array, int]:
    """A batching rule. It joins the batches if just the operands that hold images are mapped, and otherwise loops."""
    mapped = {i: jnp.moveaxis(operands[i], axis, 0) for i, axis in enumerate(axes) if axis is not None}

    def with_replaced(arrays: dict[int, jax.Array]) -> jax.Array:
        return bind(*(arrays.get(i, operand) for i, operand in enumerate(operands)))

    if list(mapped) != list(images) or not mapped[images[0]].size:
        return lax.map(with_replaced, mapped), 0
    y = with_replaced({i: lax.collapse(array, 0, 2) for i, array in mapped.items()})
    return y.reshape(*mapped[images[0]].shape[:2], *y.shape[1:]), 0


@functools.cache
def _warn_of_slow_path() -> None:
    if os.environ.get("JDL_CPU_KERNELS") != "off":
        warnings.warn(f"running on XLA's slower convolutions: {cpu.unavailable()}", JdlWarning, stacklevel=1)
