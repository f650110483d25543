"""Layer norm and RMS norm over the last axis, with the scale and the bias that follow them."""

import dataclasses
import math

import jax
import numpy as np

from jdl._graph.op import Match, MatchSite, NativeCall, Node, Op, Value
from jdl._graph.plan import is_per_channel
from jdl_kernels import cpu

# These are written as `_spelling` writes them.
_MEAN = "div(sum(x),n)"
_MEAN_SQUARE = "div(sum(square(x)),n)"
_CENTRED = f"sub(x,{_MEAN})"
_VARIANCES = (f"div(sum(square({_CENTRED})),n)", f"sub({_MEAN_SQUARE},square({_MEAN}))")
_MAX_DEPTH = 14


@dataclasses.dataclass(frozen=True, eq=False)
class Norm(Op):
    is_centred: bool
    epsilon: float
    scale: np.ndarray
    bias: np.ndarray

    on_maps = False
    on_arrays = True

    @classmethod
    def match(cls, site: MatchSite, reach: int = 3) -> Match | None:
        """`reach` is the number of scales and shifts that may lie between the norm and the site."""
        if site.op.name not in ("add", "mul", "div") or not site.output.shape or site.output.shape[-1] < 2:
            return None
        for y, other in (site.inputs, site.inputs[::-1])[: 1 if site.op.name == "div" else 2]:
            if y.shape == site.output.shape and (
                match := _affine(site, y, other, reach) or _normalised(site, y, other)
            ):
                return match
        return None

    def __call__(self, x: jax.Array, *_: jax.Array) -> jax.Array:
        scale, bias = (each.astype(np.float32).reshape(*[1] * (x.ndim - 1), -1) for each in (self.scale, self.bias))
        x = x - x.mean(-1, keepdims=True) if self.is_centred else x
        return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + self.epsilon) * scale + bias

    def lower(self, call: NativeCall, node: Node) -> cpu.Array:
        vectors = call.table(self.bias), call.table(np.append(self.scale, self.epsilon))
        return call.along_rows("layer_norm" if self.is_centred else "rms_norm", call.array(node.inputs[0]), *vectors)

    def __str__(self) -> str:
        return "layer norm" if self.is_centred else "RMS norm"


def _affine(site: MatchSite, y: Value, vector: Value, reach: int) -> Match | None:
    """Matches a norm y, times or plus a constant for each channel."""
    before = site.maker(y) if site.op.name != "div" and is_per_channel(vector) and site.wiring.uses[y] == 1 else None
    if (
        not before
        or not reach
        or not (match := Norm.match(before, reach - 1))
        or not isinstance(norm := match.op, Norm)
    ):
        return None
    values = vector.constant.reshape(-1).astype(float)
    scale, bias = (
        (norm.scale * values, norm.bias * values) if site.op.name == "mul" else (norm.scale, norm.bias + values)
    )
    return match._replace(op=dataclasses.replace(norm, scale=scale, bias=bias))


def _normalised(site: MatchSite, y: Value, divisor: Value) -> Match | None:
    """Matches y / sqrt(variance + epsilon) and y * rsqrt(variance + epsilon), where y is x or x less its mean."""
    scale = np.ones(y.shape[-1])
    root = site.maker(divisor)
    if site.op.name == "mul" and root and root.op.name == "mul" and is_per_channel(root.inputs[1]):  # as in Flax
        scale, divisor = scale * root.inputs[1].constant.reshape(-1), root.inputs[0]
    if site.op.name == "add" or divisor.shape != (*y.shape[:-1], 1):
        return None
    root = site.behind_reshapes(divisor)
    divides = site.op.name == "div"
    if root and root.op.name == "div" and not divides and _is(root.inputs[0], 1):  # as exporters write rsqrt
        root, divides = root.behind_reshapes(root.inputs[1]), True
    is_root = root and root.op.name == ("sqrt" if divides else "rsqrt")
    total = root.behind_reshapes(root.inputs[0]) if root and is_root else None
    if total is None or total.op.name != "add":
        return None
    variance, epsilon = sorted(total.inputs, key=lambda value: value.constant is not None)
    if epsilon.constant is None or epsilon.constant.min() != epsilon.constant.max():
        return None
    x = centring.inputs[0] if (centring := site.maker(y)) and centring.op.name == "sub" else y
    if centring and x is not y and _is(centring.inputs[1], 0) and x.shape == y.shape:  # as in Flax's RMS norm
        y = x
    is_centred = x.shape == y.shape and _spelling(site, y, x) == _CENTRED and _spelling(site, variance, x) in _VARIANCES
    if not is_centred and _spelling(site, variance, y) != _MEAN_SQUARE:
        return None
    return Match(Norm(is_centred, float(epsilon.constant.max()), scale, 0 * scale), (x if is_centred else y,))


def _spelling(site: MatchSite, value: Value, x: Value, depth: int = _MAX_DEPTH) -> str:
    """Writes a value as a formula of x, whose rows have n entries. Anything unknown is a question mark."""
    if value is x:
        return "x"
    if value.constant is not None:
        return "n" if _is(value, x.shape[-1]) else "0" if _is(value, 0) else "?"
    is_of_rows = math.prod(value.shape) * x.shape[-1] == math.prod(x.shape)
    maker = site.behind_reshapes(value) if is_of_rows else site.maker(value) if value.shape == x.shape else None
    if maker is None or not maker.inputs or not depth:
        return "?"
    name, inputs = maker.op.name, maker.inputs
    if name == "select_n" and _is(inputs[0], 1):  # as in jnp.var
        return _spelling(site, inputs[2], x, depth - 1)
    if not is_of_rows and {each.shape for each in inputs if each.constant is None} - {x.shape, (*x.shape[:-1], 1)}:
        return "?"
    first, *others = (_spelling(site, each, x, depth - 1) for each in inputs)
    if name == "reduce_sum":
        return f"sum({first})" if inputs[0].shape == x.shape and maker.params["axes"] == (len(x.shape) - 1,) else "?"
    is_squared = _is(inputs[1], 2) if name == "pow" else name == "integer_pow" and maker.params["y"] == 2
    if is_squared or name == "square" or (name, others) == ("mul", [first]):
        return f"square({first})"
    if name == "max" and "0" in (first, *others) and (rest := max(first, *others, key=len)) in _VARIANCES:
        return rest  # Only rounding makes a variance negative.
    return f"{name}({','.join([first, *others])})"


def _is(value: Value, number: int) -> bool:
    return value.constant is not None and bool((value.constant == number).all())
