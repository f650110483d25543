"""The one part of the convolution that differs between Hopper and Blackwell: how the products are summed."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jdl_kernels.arithmetic import Ref
from jdl_kernels.geometry import Shape
from jdl_kernels.layers import HOPPER, Target

# Takes the step and tiled buffers of pixels and weights. Adds their product, and returns once both buffers are free.
Multiply = Callable[[jax.Array, Ref, Ref], None]


def layout_of(target: Target) -> plgpu.Layout:
    """How the sums are spread over the registers."""
    return plgpu.Layout.WGMMA if target.capability == HOPPER else plgpu.Layout.TCGEN05


def sum_of_products(target: Target, shape: Shape, loop: Callable[[Multiply], None]) -> jax.Array:
    """The float32 sum of all that `loop` multiplies, from step 0 on."""

    def in_registers(total: Ref) -> jax.Array:
        def multiply(step: jax.Array, pixels: Ref, weights: Ref) -> None:
            plgpu.wgmma(total, pixels, weights)
            plgpu.wgmma_wait(0)  # The race detector cannot check this wait, so benchmarks/compile_kernels.py does.

        loop(multiply)
        return total[...]

    def in_tensor_memory(total: Ref, done: Ref) -> jax.Array:
        def multiply(step: jax.Array, pixels: Ref, weights: Ref) -> None:
            plgpu.tcgen05_mma(total, pixels, weights, done, accumulate=step > 0)
            plgpu.barrier_wait(done)

        loop(multiply)
        values = plgpu.async_load_tmem(total, layout=layout_of(target))
        plgpu.wait_load_tmem()
        return values

    if target.capability == HOPPER:
        return pl.run_scoped(in_registers, plgpu.ACC(shape, jnp.float32))
    total = plgpu.TMEM(shape, jnp.float32, collective=False)
    return pl.run_scoped(in_tensor_memory, total, plgpu.Barrier(orders_tensor_core=True))
