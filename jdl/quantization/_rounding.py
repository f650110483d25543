"""How one convolution is rounded."""

from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jdl import ops
from jdl._backend.marks import marked
from jdl._backend.overlaps import Array
from jdl._graph.plan import Order
from jdl._modules.factored import Factored
from jdl.quantization._tracing import TracedConvolution, along

LEVELS = 255  # steps from the lowest input to the highest
LARGEST_WEIGHT = 127
SMALLEST_STEP = 1e-12
_HEADROOM = 1.8  # An output's range is widened by this factor, for objects that the images lack.

_INPUT_MOMENTUM = 0.9  # as batch norm's
_OUTPUT_MOMENTUM = 0.99  # while the range narrows; it widens at once


class Calibration(nnx.Variable):
    """What was measured on images. It is saved, but no gradient changes it."""


def filter_peaks(kernel: Array, xp: ModuleType = np) -> Array:
    """Returns the largest weight of each filter of an HWIO kernel, or the largest sum of two neighbours.

    On x86 without VNNI, other runtimes add neighbouring products in 16 bits. Those sums saturate unless the two
    weights add up to at most 128, which this ensures at half the cost of keeping only 7 bits.
    """
    rows = kernel.reshape(-1, kernel.shape[3])
    return xp.maximum(abs(rows).max(0), abs(rows[1:] + rows[:-1]).max(0, initial=0))


def _filter_steps(kernel: Array, steps: Array, xp: ModuleType) -> Array:
    """Keeps the steps that the weights still fit, so that a kernel on its grid stays as it is."""
    peaks = filter_peaks(kernel, xp)
    fits = (peaks < (LARGEST_WEIGHT + 1.001) * steps) & (abs(kernel).max((0, 1, 2)) < (LARGEST_WEIGHT + 0.5) * steps)
    return xp.where(
        fits & (peaks > 0.9 * LARGEST_WEIGHT * steps), steps, xp.maximum(peaks / LARGEST_WEIGHT, SMALLEST_STEP)
    )


def _round_kernel(kernel: jax.Array, gains: jax.Array, steps: jax.Array, axes: Order) -> jax.Array:
    kernel = kernel / along(gains, axes[2])
    steps = _filter_steps(jax.lax.stop_gradient(kernel).transpose(axes), steps, jnp)
    return ops.fake_quantize(kernel, along(steps, axes[3]), low=-LARGEST_WEIGHT, high=LARGEST_WEIGHT)


# The mark makes a predictor fold it as one program, where it would compile each equation.
_rounded_kernel = marked("round_kernel", _round_kernel, static_argnums=3)


class Rounding(nnx.Module):
    """The grids of a convolution's input and kernel. In training they follow the values and the weights.

    Attributes:
        reach: how far the input's grid goes below 0, and above it.
        clips: each of those over the input's own extreme.
        gains: multiply the input's channels before it is rounded, and divide the kernel's.
        steps: of each filter's grid. One that no longer fits its weights is replaced.
        offset: is added to each filter's result. It undoes the mean error of the kernel's rounding.
        output_range: the lowest and the highest result of each filter, [2, F].
        has_gains: whether any gain is not 1.
        can_round_output: whether the results may be rounded too, which ONNX Runtime's integer kernels need.
    """

    def __init__(
        self, kernel_shape: tuple[int, ...], kernel_axes: Order, has_gains: bool, can_round_output: bool
    ) -> None:
        if sorted(kernel_axes) != [0, 1, 2, 3]:
            raise TypeError("kernel_axes must be an order of four axes")
        self.kernel_axes = tuple(kernel_axes)
        self.has_gains = has_gains
        self.can_round_output = can_round_output
        self.reach = _blank((2,), 1)
        self.clips = _blank((2,), 1)
        self.gains = _blank((kernel_shape[kernel_axes[2]],), 1)
        self.offset = _blank((kernel_shape[kernel_axes[3]],), 0)
        self.steps = _blank(self.offset.shape, 0)
        self.output_range = _blank((2, *self.offset.shape), 0)
        self.deterministic = True
        self.rounds_output = False  # The exporter sets it.

    def options(self) -> dict[str, Any]:
        """The constructor's arguments after the first, as JSON holds them."""
        return {name: getattr(self, name) for name in ("kernel_axes", "has_gains", "can_round_output")}

    def for_kernel(self, shape: tuple[int, ...]) -> "Rounding":
        """Returns a copy for other filters on the same input. It knows nothing of their results yet."""
        other = Rounding(shape, **self.options())
        other.reach, other.clips, other.gains = nnx.clone((self.reach, self.clips, self.gains))
        return other

    def set_view(self, deterministic: bool | None = None) -> None:
        """Lets `nnx.view` choose the mode."""
        if deterministic is not None:
            self.deterministic = deterministic

    def __call__(self, convolution: TracedConvolution, integers: jax.Array | None = None) -> jax.Array:
        """`integers` stand for the kernel, if it has been rounded to `steps` already."""
        x, gains = convolution.x, self.gains[...]
        if self.has_gains:
            x = x * along(gains, convolution.input_axes[3]).astype(x.dtype)
        if not self.deterministic:
            self._follow_input(jax.lax.stop_gradient(x).astype(np.float32))
            self._follow_kernel(jax.lax.stop_gradient(convolution.kernel))
        below, above = self.reach[...]
        scale = jnp.maximum((below + above) / LEVELS, SMALLEST_STEP)
        x = ops.fake_quantize(x, scale, jnp.round(below / scale), low=0, high=LEVELS)
        axis = convolution.output_axes[3]
        if integers is None:
            y = convolution.linear(x, _rounded_kernel(convolution.kernel, gains, self.steps[...], self.kernel_axes))
        else:
            y = convolution.linear(x, integers, self.steps[...])
        y = y + along(self.offset[...], axis).astype(y.dtype)
        if not self.deterministic and self.can_round_output:
            self._follow_output(jax.lax.stop_gradient(y).astype(np.float32), axis)
        return self._rounded_output(y, axis) if self.rounds_output and self.can_round_output else y

    def integers(self, kernel: np.ndarray) -> Factored:
        """Returns the kernel as it is rounded. Its factors are the steps, and then any gains."""
        gains = along(np.asarray(self.gains[...]), self.kernel_axes[2])
        kernel = kernel / gains if self.has_gains else kernel
        steps = _filter_steps(kernel.transpose(self.kernel_axes), np.asarray(self.steps[...]), np)
        steps = along(steps, self.kernel_axes[3])
        return Factored(np.rint(kernel / steps).astype(np.int8), (steps, gains) if self.has_gains else (steps,))

    def _follow_kernel(self, kernel: jax.Array) -> None:
        kernel = kernel.transpose(self.kernel_axes) / along(self.gains[...], 2)
        self.steps[...] = _filter_steps(kernel, self.steps[...], jnp)

    def _follow_input(self, x: jax.Array) -> None:
        seen = jnp.maximum(jnp.stack([-x.min(), x.max()]), 0) * self.clips[...]
        self.reach[...] = _INPUT_MOMENTUM * self.reach[...] + (1 - _INPUT_MOMENTUM) * seen

    def _follow_output(self, y: jax.Array, axis: int) -> None:
        axes = tuple(other for other in range(4) if other != axis)
        seen = jnp.stack([y.min(axes), y.max(axes)])
        low, high = _OUTPUT_MOMENTUM * self.output_range[...] + (1 - _OUTPUT_MOMENTUM) * seen
        self.output_range[...] = jnp.stack([jnp.minimum(low, seen[0]), jnp.maximum(high, seen[1])])

    def _rounded_output(self, y: jax.Array, axis: int) -> jax.Array:
        low, high = self.output_range[...]
        steps = along(output_steps(low, high), axis)
        middle = along((low + high) / 2, axis)
        return ops.fake_quantize((y - middle) / steps, 1.0, 128, low=0, high=LEVELS) * steps + middle


def output_steps(low: Array, high: Array) -> Array:
    """A filter that was constant gets a thousandth of the widest range."""
    widths = high - low
    return (widths + 1e-3 * widths.max() + 1e-20) * np.float32(_HEADROOM / LEVELS)


def _blank(shape: tuple[int, ...], value: float) -> Calibration:
    return Calibration(jax.device_put(np.full(shape, value, np.float32)))
