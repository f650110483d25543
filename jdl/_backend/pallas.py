"""Chooses the Pallas kernel for a layer. The convolution's and reorg's primitives ask for it as they are lowered."""

import functools
from collections.abc import Callable

import jax
from jax.interpreters import mlir

from jdl._backend import dispatch, sharding, wins
from jdl._base.errors import JdlError
from jdl_kernels import families
from jdl_kernels.families import Choice
from jdl_kernels.layers import Layer, Target

# The family of kernels that a CPU interprets, or None for the first that this JAX has. Only tests change it.
interpreted = jax.make_user_context(None)


def default_target() -> Target:
    return families.target_of(dispatch.default_platform())


def choose(op: str, layer: Layer, target: Target, required: bool, family: str | None) -> Choice | None:
    """The kernel that won at this layer, or else None. If one is `required`, the first that can run, or an error."""
    names = [family] if family and target.interpreted else families.candidates(target)
    win = wins.win_at(layer) if target == default_target() else None
    choices = [win] if win and win.family in names else []
    reasons = []
    for choice in choices + [Choice(name) for name in names if required]:
        if (reason := families.why_unsupported(choice.family, layer, target)) is None:
            return choice
        reasons.append(reason)
    if required:
        reason = "; ".join(dict.fromkeys(reasons)) or "the kernels are for NVIDIA GPUs and TPUs"
        raise JdlError(f"{op}: implementation='pallas' cannot run: {reason}")
    return None


def choose_while_tracing(op: str, implementation: str | None, layer: Layer, *arrays: jax.Array) -> Choice | None:
    """For the default device. Sharding, vmap or another platform can still change the choice at lowering."""
    on_a_mesh = sharding.is_on_a_mesh(*arrays)
    if implementation not in (None, "pallas") or (implementation is None and on_a_mesh):
        return None
    share = layer._replace(x=(1, *layer.x[1:])) if on_a_mesh else layer
    return choose(op, share, default_target(), implementation == "pallas", interpreted.value)


def kernel_for(
    op: str, layer: Layer, platform: str, context: mlir.LoweringRuleContext, required: bool, family: str | None
) -> Callable[..., jax.Array] | None:
    """While lowering: `families.run` for the chosen kernel, or None where XLA is to stand in."""
    if not required and dispatch.must_be_portable(context):
        return None
    target = families.target_of(platform)
    choice = choose(op, layer, target, required, family)
    return None if choice is None else functools.partial(families.run, choice, layer, target)


def lower(kernel: Callable[..., jax.Array], context: mlir.LoweringRuleContext, *operands: mlir.ir.Value) -> object:
    # A kernel sees one device's share. Types that vary over a mesh would only trip the interpreter.
    context = context.replace(avals_in=[jax.core.ShapedArray(aval.shape, aval.dtype) for aval in context.avals_in])
    with jax.numpy_dtype_promotion("standard"):
        return mlir.lower_fun(kernel, multiple_results=False)(context, *operands)
