"""Measures each convolution's values on the images, and how much the model's results depend on them.

The gradient of a random projection of the results is taken for each image. Its square is an unbiased estimate of the
squared error in the results that a unit of error in each value causes, so one backward pass serves every layer.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jdl._backend.jax_internals import opened
from jdl._base.errors import JdlError
from jdl._graph.plan import Order, permuted
from jdl.quantization._tracing import Trace, TracedConvolution, kernels_of
from jdl_kernels import cpu

_SAMPLED_VALUES = 1 << 18  # of each layer's input, over all images


@dataclasses.dataclass
class MeasuredLayer:
    """A kernel, and the convolutions that use it. The lists have an entry for each image and call."""

    kernel: np.ndarray  # in its variable's layout
    kernel_axes: Order
    products: int = 0  # multiply-adds for one image
    saving: float = 0
    is_last: bool = False  # no convolution that int8 would speed up reads its results
    input_ranges: list[np.ndarray] = dataclasses.field(default_factory=list)  # [2, C]
    output_ranges: list[np.ndarray] = dataclasses.field(default_factory=list)  # [2, F]
    moments: list[np.ndarray] = dataclasses.field(default_factory=list)  # the input's mean and mean square, [2, C]
    samples: list[np.ndarray] = dataclasses.field(default_factory=list)  # pixels of the input, [P, C]
    sample_weights: list[np.ndarray] = dataclasses.field(default_factory=list)  # what an error in each value costs
    output_weights: list[np.ndarray] = dataclasses.field(default_factory=list)  # and one all over a filter's map, [F]

    def record(self, arrays: Sequence[np.ndarray], share: int) -> None:
        """Takes one of `share` images. The arrays are [pixels, channels]."""
        x, y, x_gradient, y_gradient = arrays
        self.input_ranges.append(_range(x))
        self.output_ranges.append(_range(y))
        self.moments.append(np.stack([np.ones(len(x), x.dtype) @ x, np.einsum("pc,pc->c", x, x)]) / len(x))
        self.output_weights.append(np.einsum("pc,pc->c", y_gradient, y_gradient))
        # Few pixels decide a detector's results, so they are drawn by their importance.
        importance = np.einsum("pc,pc->p", x_gradient, x_gradient).astype(float)
        importance += 0.1 * importance.mean() + 1e-100
        count = max(_SAMPLED_VALUES // (x.shape[1] * share), 16)
        stride = importance.sum() / count
        drawn = np.searchsorted(importance.cumsum(), (np.arange(count) + 0.5) * stride).clip(max=len(x) - 1)
        pixels, times = np.unique(drawn, return_counts=True)
        shares = (times * stride / importance[pixels]).astype(np.float32)
        self.samples.append(x[pixels])
        self.sample_weights.append(x_gradient[pixels] ** 2 * shares[:, None])


def _range(array: np.ndarray) -> np.ndarray:
    """NumPy is slow on short rows, so neighbouring pixels are joined first."""
    channels = array.shape[1]
    rows = array.reshape(-1, math.gcd(len(array), 16) * channels)
    return np.stack([rows.min(0).reshape(-1, channels).min(0), rows.max(0).reshape(-1, channels).max(0)])


class Meter:
    """`layers` lists a model's convolutions by their kernels' paths, and `measure` fills in their statistics."""

    def __init__(self, model: nnx.Module, shape: Sequence[int]) -> None:
        self.layers: dict[str, MeasuredLayer] = {}
        self._x = jax.ShapeDtypeStruct((1, *shape), np.float32)
        self._trace = Trace(lambda model, x: model(x), model, [self._x])
        self._calls: list[tuple[str, Order, Order, Any]] = []

        def visit(each: TracedConvolution) -> jax.Array:
            y = each.linear(each.x, each.kernel)
            x, kernel = permuted(each.x.shape, each.input_axes), permuted(each.kernel.shape, each.kernel_axes)
            layer = self.layers.setdefault(
                each.name, MeasuredLayer(np.asarray(kernels[each.name][...]), each.kernel_axes)
            )
            layer.products += y.size * math.prod(kernel[:3])
            if each.x.dtype == each.kernel.dtype == y.dtype == np.float32 and each.geometry.groups == 1:
                layer.saving += cpu.int8_saving(x, kernel, each.geometry)
            self._calls.append((each.name, each.input_axes, each.output_axes, (each.x.shape, y.shape)))
            maps.append((each.x, y))
            return y

        def inputs_and_outputs(state: nnx.State, x: jax.Array) -> list[tuple[jax.Array, jax.Array]]:
            self._trace.run(state, [x], visit)
            return [maps[index] for index, call in enumerate(self._calls) if self.layers[call[0]].saving > 0]

        kernels = kernels_of(model)
        maps: list[tuple[jax.Array, jax.Array]] = []
        jaxpr, _ = opened(jax.make_jaxpr(inputs_and_outputs)(self._trace.state, self._x))
        self._calls = [call for call in self._calls if self.layers[call[0]].saving > 0]
        read = set(map(id, jaxpr.outvars[::2]))
        for equation in reversed(jaxpr.eqns):
            if read.intersection(map(id, equation.outvars)):
                read.update(map(id, equation.invars))
        for call, y in zip(self._calls, jaxpr.outvars[1::2], strict=True):
            self.layers[call[0]].is_last |= id(y) not in read

    def measure(self, inputs: Sequence[np.ndarray], errors: Callable[[Any], jax.Array]) -> None:
        """`errors(outputs)` is a vector. The squared length of its change is the cost of an error, for one image."""

        def projection(nudges: list[Any], state: nnx.State, x: jax.Array, signs: jax.Array) -> tuple[jax.Array, Any]:
            maps: list[tuple[jax.Array, jax.Array]] = []

            def visit(each: TracedConvolution) -> jax.Array:
                if not self.layers[each.name].saving:
                    return each.linear(each.x, each.kernel)
                before, after = nudges[len(maps)]
                maps.append((each.x, each.linear(each.x + before, each.kernel)))
                return maps[-1][1] + after

            return errors(self._trace.run(state, [x], visit, detach=False)[0]) @ signs, maps

        @jax.jit
        def gradients(state: nnx.State, x: jax.Array, signs: jax.Array) -> Any:
            nudges = [[jnp.zeros(shape, np.float32) for shape in shapes] for *_, shapes in self._calls]
            return jax.grad(projection, has_aux=True)(nudges, state, x, signs)

        state = self._trace.state
        size = jax.eval_shape(lambda state, x: errors(self._trace.run(state, [x], _plain)[0]), state, self._x).size
        random = np.random.default_rng(0)
        for x in inputs:
            signs = random.choice(np.array([-1, 1], np.float32), size)
            for call, gradient, maps in zip(self._calls, *gradients(state, x[None], signs), strict=True):
                name, *orders, _ = call
                arrays = [_as_pixels(*pair) for pair in zip((*maps, *gradient), orders * 2, strict=True)]
                self.layers[name].record(arrays, len(inputs))
                if not np.isfinite(self.layers[name].output_ranges[-1]).all():
                    raise JdlError(f"quantize: the model itself gives NaN or infinity, in the convolution of {name}")


def _plain(convolution: TracedConvolution) -> jax.Array:
    return convolution.linear(convolution.x, convolution.kernel)


def _as_pixels(array: jax.Array, axes: Order) -> np.ndarray:
    return np.asarray(array).transpose(axes).reshape(-1, array.shape[axes[3]])
