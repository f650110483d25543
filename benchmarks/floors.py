"""Measures the processor's peak rates, which give a lower bound on a network's time."""

import functools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np
from measuring import sample

import jdl
from jdl._graph.nodes import Conv
from jdl._graph.plan import Plan
from jdl_kernels.cpu.algorithms import tile_sizes
from jdl_kernels.cpu.costs import work


class Ceilings(NamedTuple):
    flops: float  # per second
    bytes: float  # read from main memory per second


def measure_ceilings(threads: int, seconds: float) -> Ceilings:
    """Takes the best times of a large matrix product, by NumPy or by jdl, and of reading 512 MiB."""
    x = np.ones((1, 48, 48, 768), np.float32)
    kernel = np.ones((1, 1, 768, 768), np.float32)
    predictor = jdl.for_inference(lambda x: jdl.ops.conv2d(x, jax.numpy.asarray(kernel)))
    products: list[Callable[[], object]] = [
        functools.partial(predictor, jax.device_put(x)),
        lambda: x.reshape(-1, 768) @ kernel[0, 0],
    ]
    product = min(min(sample(run, seconds)) for run in products)
    parts = np.array_split(np.ones(1 << 26, np.uint64), threads)
    with ThreadPoolExecutor(threads) as pool:
        reading = min(sample(lambda: list(pool.map(np.bitwise_or.reduce, parts)), seconds))
    return Ceilings(2 * x.size * 768 / product, (8 << 26) / reading)


def floor_seconds(plan: Plan, ceilings: Ceilings) -> float:
    """Sums, for each convolution's best algorithm, the longer of its multiplications and the reading of its weights.

    Everything else counts as free: transforms, activations, pools, and moving the maps.
    """
    total = 0.0
    for op, inputs, _ in plan.nodes:
        if isinstance(op, Conv):
            size = op.geometry.output_shape(inputs[0].shape, op.kernel.shape)[:3]
            pairs = math.prod(op.kernel.shape[2:])
            tiles = (0, *tile_sizes(op.kernel.shape, op.geometry))
            options = [work(tile, size, op.kernel.shape, op.geometry) for tile in tiles]
            total += pairs * min(
                max(2 * products / ceilings.flops, 4 * weights / ceilings.bytes) for products, weights in options
            )
    return total
