"""The activations' formulas, by name: Darknet's, and the usual ones of other frameworks."""

import re
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jdl._backend.dtypes import widen
from jdl._backend.marks import marked
from jdl._base.errors import JdlError

Activation = str | Callable[[jax.Array], jax.Array]


def _mish(x: jax.Array) -> jax.Array:
    # tanh(softplus(x)) with one exp. It is 1 to the last bit long before the cap, also in float64.
    e = jnp.exp(jnp.minimum(x, 20))
    n = e * (e + 2)
    return x * (n / (n + 2))


def _elu(x: jax.Array, alpha: float = 1.0) -> jax.Array:
    return jnp.where(x >= 0, x, alpha * jnp.expm1(jnp.where(x >= 0, 0, x)))


def _stair(x: jax.Array) -> jax.Array:
    return jnp.floor(x / 2) + jnp.where(jnp.floor(x) % 2 == 0, 0, x - jnp.floor(x))


def _three_slopes(x: jax.Array, low: float, high: float, inner: float, outer: float) -> jax.Array:
    clipped = jnp.clip(x, low, high)
    return inner * clipped + outer * (x - clipped)


def _share_of_channels(e: jax.Array) -> jax.Array:
    return e / (e.sum(-1, keepdims=True) + 1e-4)


def _softmax_of_channels(x: jax.Array) -> jax.Array:
    # exp(x) / (sum + 1e-4), scaled so that large inputs do not overflow.
    top = jax.lax.stop_gradient(jnp.maximum(x.max(-1, keepdims=True), 0))
    e = jnp.exp(x - top)
    return e / (e.sum(-1, keepdims=True) + 1e-4 * jnp.exp(-top))


# At 0 the rectifiers take the gradient of their lower side, as in Darknet.
_FORMULAS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "leaky": lambda x: jnp.where(x > 0, x, 0.1 * x),
    "relie": lambda x: jnp.where(x > 0, x, 0.01 * x),
    "relu": jax.nn.relu,
    "relu6": jax.nn.relu6,
    "ramp": lambda x: jax.nn.relu(x) + 0.1 * x,
    "logistic": jax.nn.sigmoid,
    "loggy": lambda x: jnp.tanh(x / 2),
    "tanh": jnp.tanh,
    "elu": _elu,
    "selu": lambda x: 1.0507 * _elu(x, 1.6732),
    "gelu": lambda x: 0.5 * x * (1 + jnp.tanh(0.797885 * x + 0.035677 * x**3)),
    "swish": jax.nn.silu,
    "mish": _mish,
    "hard_mish": lambda x: x * jnp.clip(x / 2 + 1, 0, 1),
    "hard_swish": jax.nn.hard_swish,
    "hard_sigmoid": jax.nn.hard_sigmoid,
    "hardtan": lambda x: jnp.clip(x, -1, 1),
    "lhtan": lambda x: _three_slopes(x, 0, 1, 1, 0.001),
    "plse": lambda x: _three_slopes(x, -4, 4, 0.125, 0.01) + 0.5,
    "stair": _stair,
    "normalize_channels": lambda x: _share_of_channels(jax.nn.relu(x)),
    "normalize_channels_softmax": _softmax_of_channels,
    "normalize_channels_softmax_maxval": lambda x: _share_of_channels(jnp.exp(x - x.max(-1, keepdims=True))),
}


def _widened(formula: Callable[[jax.Array], jax.Array]) -> Callable[[jax.Array], jax.Array]:
    """Computes in at least float32: mish's intermediate values overflow float16."""
    return lambda x: formula(widen(x)).astype(x.dtype)


FUNCTIONS = {name: marked(name, _widened(formula)) for name, formula in _FORMULAS.items()}
FUNCTIONS |= {"linear": lambda x: x, "revleaky": FUNCTIONS["leaky"]}


# Other frameworks' names. `leaky_relu` has their slope of 0.01, and not Darknet's 0.1.
_OTHER_NAMES = {
    "linear": "identity",
    "logistic": "sigmoid",
    "swish": "silu",
    "relie": "leaky_relu lrelu",
    "hard_swish": "h_swish hard_silu",
    "hard_sigmoid": "h_sigmoid",
    "hardtan": "hard_tanh",
}


def _letters(name: str) -> str:
    return re.sub("[-_ ]", "", name.lower())


_BY_SPELLING = {_letters(each): name for name in FUNCTIONS for each in (name, *_OTHER_NAMES.get(name, "").split())}


def activation_named(spelling: str) -> str | None:
    """The key in `FUNCTIONS` that a name stands for, whatever its letter case and separators."""
    return _BY_SPELLING.get(_letters(spelling))


def activation_hint(spelling: str) -> str:
    """The end of the message about an unknown name.

    Names that differ by a letter are often different functions (celu and selu, prelu and relu, smish and swish).
    So a name is suggested only for a long word with swapped letters or a wrong vowel.
    """

    def outline(name: str) -> tuple[str, list[str]]:
        return name[:1], sorted(re.sub("[aeiou]", "", name))

    word = _letters(spelling)
    for letters, name in _BY_SPELLING.items():
        if outline(letters) == outline(word) and len(word) > 4:
            return f"did you mean {name!r}?"
    choices = (f"{name} ({_OTHER_NAMES[name].split()[0]})" if name in _OTHER_NAMES else name for name in FUNCTIONS)
    return f"the choices are {', '.join(sorted(choices))}"


def resolve_activation(op: str, activation: Activation) -> Activation:
    """Returns a callable unchanged, and a name as `FUNCTIONS` spells it."""
    if callable(activation):
        return activation
    name = activation_named(activation) if isinstance(activation, str) else None
    if name is None:
        raise JdlError(f"{op}: unknown activation {activation!r}; {activation_hint(str(activation))}")
    return name


def apply_activation(x: jax.Array, activation: Activation) -> jax.Array:
    """Applies an activation that `resolve_activation` returned."""
    return activation(x) if callable(activation) else FUNCTIONS[activation](x)
