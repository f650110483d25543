"""What jdl relies on that JAX does not document, or that differs between its versions."""

from collections.abc import Sequence
from typing import Any, cast

from jax._src import xla_bridge
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn
from jax.interpreters.mlir import LoweringRuleContext

JIT = "jit"
# The primitives that only run the function in their parameters. JAX 0.12 renamed "closed_call" to "eval_jaxpr".
_CALLS = frozenset([JIT, "call", "closed_call", "eval_jaxpr", "custom_jvp_call", "custom_vjp_call", "remat2"])
IDENTITIES = frozenset(["name", "stop_gradient", "copy"])


def called_by(equation: JaxprEqn) -> ClosedJaxpr | Jaxpr | None:
    """The function that an equation runs, if it does nothing else."""
    if equation.primitive.name not in _CALLS:
        return None
    return equation.params.get("jaxpr") or equation.params["call_jaxpr"]


def opened(traced: ClosedJaxpr | Jaxpr) -> tuple[Jaxpr, dict[Any, Any]]:
    """A jaxpr and the values of its constant variables. Newer JAX has one class for both forms."""
    jaxpr: Any = getattr(traced, "jaxpr", traced)
    return jaxpr, dict(zip(jaxpr.constvars, getattr(traced, "consts", ()), strict=True))


def is_same_call(first: JaxprEqn, second: JaxprEqn) -> bool:
    """Whether two jit equations run the same untransformed function: jit then gives both its one cached jaxpr."""
    return called_by(first) is called_by(second)


def evaluate(equation: JaxprEqn, arrays: Sequence[Any]) -> list[Any]:
    """Runs one equation."""
    primitive = equation.primitive
    with equation.ctx.manager:
        results = primitive.bind(*arrays, **primitive.get_bind_params(equation.params))
    return list(results) if primitive.multiple_results else [results]


def source_line(equation: JaxprEqn) -> str | None:
    """The innermost line outside any installed library that led to the equation."""
    frames = getattr(equation.source_info.traceback, "frames", ())
    return next(
        (f"{each.file_name}, line {each.line_num}" for each in frames if "-packages" not in each.file_name), None
    )


def operand_types(context: LoweringRuleContext) -> Sequence[ShapedArray]:
    """The shapes and dtypes of the operands of the equation that is being lowered."""
    return cast(Sequence[ShapedArray], context.avals_in)


def is_for_export(context: LoweringRuleContext) -> bool:
    """Whether `jax.export` is lowering the program."""
    return context.module_context.lowering_parameters.for_export


def device_count(context: LoweringRuleContext) -> int:
    """How many devices XLA splits the program over. Inside shard_map the context has no count, and it is one."""
    return getattr(context.module_context.axis_context, "num_devices", 1)


def has_started() -> bool:
    """Whether JAX has started a backend, and with it threads. It takes no lock, which a fork may have left held."""
    return bool(xla_bridge._backends)
