"""Chooses the Pallas kernel for a layer. The convolution's and reorg's primitives ask for it as they are lowered."""

import functools
from collections.abc import Callable, Sequence

import jax
from jax.interpreters import mlir

from jdl._backend import dispatch, wins
from jdl._backend.jax_internals import operand_types
from jdl._base.errors import JdlError
from jdl_kernels import families
from jdl_kernels.families import Choice
from jdl_kernels.layers import PallasLayer, Target

# The family of kernels that a CPU interprets, or None for the first that this JAX has. Only tests change it.
interpreted = jax.make_user_context(None)


def default_target() -> Target:
    return families.target_of(dispatch.default_platform())


def choose_while_tracing(op: str, implementation: str | None, layer: PallasLayer, on_a_mesh: bool) -> Choice | None:
    """Chooses for the default device. Sharding, vmap or another platform can still change the choice at lowering."""
    if implementation not in (None, "pallas"):
        return None
    target = default_target()
    won = None if on_a_mesh else _winner(layer, target, interpreted.value)
    if won or implementation is None:
        return won
    # A device may get only a share of the batch, so the limits on the whole of it are checked at lowering.
    return _first_supported(op, layer._replace(x=(1, *layer.x[1:])), target, interpreted.value)


def kernel_for(
    op: str, layer: PallasLayer, platform: str, context: mlir.LoweringRuleContext, required: bool, family: str | None
) -> Callable[..., jax.Array] | None:
    """Chooses while lowering. Returns `families.run` for that kernel, or None if XLA is to run the layer."""
    if not required and dispatch.must_be_portable(context):
        return None
    target = families.target_of(platform)
    choice = _winner(layer, target, family) or (_first_supported(op, layer, target, family) if required else None)
    return None if choice is None else functools.partial(families.run, choice, layer, target)


def lower(
    kernel: Callable[..., jax.Array], context: mlir.LoweringRuleContext, *operands: mlir.ir.Value
) -> Sequence[mlir.ir.Value]:
    # A kernel sees one device's share. Types that vary over a mesh would only trip the interpreter.
    context = context.replace(
        avals_in=[jax.core.ShapedArray(aval.shape, aval.dtype) for aval in operand_types(context)]
    )
    with jax.numpy_dtype_promotion("standard"):
        return mlir.lower_fun(kernel, multiple_results=False)(context, *operands)


def _candidates(target: Target, family: str | None) -> Sequence[str]:
    return [family] if family and target.interpreted else families.candidates(target)


def _winner(layer: PallasLayer, target: Target, family: str | None) -> Choice | None:
    """The kernel that the table of wins lists for this layer, unless this JAX can no longer run it."""
    win = wins.win_at(layer) if target == default_target() else None
    if win is None or win.family not in _candidates(target, family):
        return None
    return None if families.why_unsupported(win.family, layer, target) else win


def _first_supported(op: str, layer: PallasLayer, target: Target, family: str | None) -> Choice:
    reasons = []
    for name in _candidates(target, family):
        if (reason := families.why_unsupported(name, layer, target)) is None:
            return Choice(name)
        reasons.append(reason)
    reason = "; ".join(dict.fromkeys(reasons)) or "the kernels are for NVIDIA GPUs and TPUs"
    raise JdlError(f"{op}: implementation='pallas' cannot run: {reason}")
