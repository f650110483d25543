"""All that jdl uses of Pallas's Triton lowering. jax 0.12.2 has removed it."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from jdl_kernels.arithmetic import Ref
from jdl_kernels.geometry import Shape
from jdl_kernels.gpu.triton.tiling import Tiles


@dataclasses.dataclass(frozen=True)
class Buffer:
    """An array in device memory, addressed by flat indices. Only lanes that are `live` touch it."""

    ref: Ref
    interpreted: bool

    def load(self, index: jax.Array, live: jax.Array) -> jax.Array:
        """Dead lanes give zero."""
        live = jnp.broadcast_to(live, index.shape)
        values = triton.load(self.ref.at[index], mask=live, other=0)
        if self.interpreted and jnp.issubdtype(values.dtype, jnp.floating):
            # The interpreter clamps a stray index, which would hide a missing mask from the tests.
            return jnp.where(live & ((index < 0) | (index >= self.ref.size)), jnp.nan, values)
        return values

    def store(self, index: jax.Array, values: jax.Array, live: jax.Array) -> None:
        if self.interpreted:  # In the interpreter, a dead lane overwrites a live one with the same index.
            index = jnp.where(live, index, self.ref.size)
        triton.store(self.ref.at[index], values, mask=jnp.broadcast_to(live, index.shape))


def launch(
    kernel: Callable[..., None],
    operands: Sequence[jax.Array],
    output: Shape,
    grid: Shape,
    tiles: Tiles,
    interpret: bool,
) -> jax.Array:
    """Runs `kernel(output, *operands)`, on `Buffer`s, at each point of the grid."""

    def body(*refs: Ref) -> None:
        *inputs, result = (Buffer(ref, interpret) for ref in refs)
        kernel(result, *inputs)

    like = jax.typeof(operands[0])
    call = pl.pallas_call(
        body,
        jax.ShapeDtypeStruct((math.prod(output),), like.dtype, manual_axis_type=like.manual_axis_type),
        grid=grid,
        interpret=interpret,
        name=f"jdl_{kernel.__name__}",
        compiler_params=triton.CompilerParams(num_warps=tiles.warps, num_stages=tiles.stages),
    )
    return call(*(operand.ravel() for operand in operands)).reshape(output)


def span(block: jax.Array, size: int) -> jax.Array:
    """The indices in the block of that number."""
    return block * size + jnp.arange(size, dtype=jnp.int32)
