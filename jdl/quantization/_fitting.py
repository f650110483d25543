"""Chooses the grids that cost a convolution least, from its statistics."""

from typing import NamedTuple

import jax
import numpy as np

from jdl.quantization._measuring import MeasuredLayer
from jdl.quantization._rounding import LARGEST_WEIGHT, LEVELS, Rounding, filter_peaks, output_steps

# A channel's gain is a power of how much narrower it is than the widest, as in SmoothQuant (Xiao et al., 2023).
_POWERS = (0.25, 0.5, 0.75)
_MAX_NARROWNESS = 256
_CLIPS = (1.15, 1, 0.85, 0.7, 0.58, 0.48, 0.4, 0.32, 0.25)  # the share of the input's range that the grid covers


class Grid(NamedTuple):
    """A way to round a convolution's input, which decides the kernel's grid too."""

    cost: float  # the squared error that it adds to the model's results
    gains: np.ndarray
    reach: tuple[float, float]
    clips: tuple[float, float]


def best_grids(layer: MeasuredLayer) -> tuple[Grid, Grid]:
    """Returns the best grid without gains, and the best with them."""
    kernel = layer.kernel.transpose(layer.kernel_axes)
    mean, square = np.mean(layer.moments, 0)
    ranges = _hull(layer.input_ranges)
    samples, weights = np.concatenate(layer.samples), np.concatenate(layer.sample_weights)
    output_weights = np.sum(layer.output_weights, 0, float)
    peaks = np.maximum(kernel.max((0, 1)), -kernel.min((0, 1)))  # [C, F]
    peaks *= filter_peaks(kernel) / np.maximum(peaks.max(0), 1e-30)
    variances = (square - mean**2).clip(0) * kernel.shape[0] * kernel.shape[1]
    widths = abs(ranges).max(0) + np.float32(1e-20)

    def best_grid(power: float) -> Grid:
        gains = np.minimum(widths.max() / widths, _MAX_NARROWNESS) ** np.float32(power)
        grid = _input_grid(samples, weights, ranges, gains)
        steps = (peaks / gains[:, None]).max(0) / LARGEST_WEIGHT
        return grid._replace(cost=float(grid.cost + output_weights @ steps**2 / 12 * (variances @ gains**2)))

    return best_grid(0), min(map(best_grid, _POWERS), key=lambda grid: grid.cost)


def output_cost(layer: MeasuredLayer) -> float:
    """The squared error that rounding the convolution's results would add."""
    return float(np.sum(layer.output_weights, 0, float) @ output_steps(*_hull(layer.output_ranges)) ** 2 / 12)


def bfloat16_cost(layer: MeasuredLayer) -> float:
    """The squared error that multiplying in bfloat16 would add. The kernel's share is taken to equal the input's."""
    pairs = zip(layer.sample_weights, layer.samples, strict=True)
    return float(sum(np.vdot(weights, samples**2) for weights, samples in pairs)) * 2 * 2.0**-15 / 12


def fitted(layer: MeasuredLayer, grid: Grid, can_round_output: bool) -> tuple[Rounding, np.ndarray]:
    """Returns the layer's rounding, and its kernel on the grid."""
    rounding = Rounding(layer.kernel.shape, layer.kernel_axes, bool((grid.gains != 1).any()), can_round_output)
    rounding.gains.set_value(jax.device_put(grid.gains))
    integers = rounding.integers(layer.kernel)
    kernel = integers.product()
    errors = (layer.kernel - kernel).transpose(layer.kernel_axes).sum((0, 1))
    for variable, value in (
        (rounding.steps, integers.factors[0].ravel()),
        (rounding.reach, grid.reach),
        (rounding.clips, grid.clips),
        (rounding.offset, np.mean(layer.moments, 0)[0] @ errors),
        (rounding.output_range, _hull(layer.output_ranges)),
    ):
        variable.set_value(jax.device_put(np.asarray(value, np.float32)))
    return rounding, kernel


def _hull(ranges: list[np.ndarray]) -> np.ndarray:
    return np.stack([np.min(ranges, 0)[0], np.max(ranges, 0)[1]])


def _input_grid(samples: np.ndarray, weights: np.ndarray, ranges: np.ndarray, gains: np.ndarray) -> Grid:
    """Balances the noise of rounding against the error of clipping, for each end of the range by itself."""
    values, weights = (samples * gains).ravel(), (weights / gains**2).ravel()
    noise = weights @ (values != 0).astype(np.float32) / 12  # 0 is on the grid
    ends, clipping = [], []
    for sign, extreme in ((-1, (ranges[0] * gains).min()), (1, (ranges[1] * gains).max())):
        ends.append(max(sign * extreme, 0) * np.array(_CLIPS))
        outer = sign * values > ends[-1].min()
        clipping.append((sign * values[outer] - ends[-1][:, None]).clip(0) ** 2 @ weights[outer])
    costs = noise * (np.add.outer(*ends) / LEVELS) ** 2 + np.add.outer(*clipping)
    below, above = np.unravel_index(costs.argmin(), costs.shape)
    return Grid(costs[below, above], gains, (ends[0][below], ends[1][above]), (_CLIPS[below], _CLIPS[above]))
