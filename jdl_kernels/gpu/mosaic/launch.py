"""What every Mosaic GPU kernel needs: its launch, its place in the grid, and buffers in shared memory."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jdl_kernels.arithmetic import Ref, split
from jdl_kernels.geometry import Shape


def launch(
    kernel: Callable[..., None],
    operands: Sequence[jax.Array],
    output: Shape,
    scratch: Sequence[object],
    grid: Shape,
    interpret: bool,
) -> jax.Array:
    """Runs `kernel(point, output, *scratch, *operands)` at each point of the grid. Its last axis varies fastest."""

    def body(*refs: Ref) -> None:
        # CUDA allows few programs along the second and third axes of a grid, so this one has a single axis.
        kernel(unravel(lax.axis_index("program"), grid), *refs[len(operands) :], *refs[: len(operands)])

    body.__name__ = f"jdl_{kernel.__name__}"
    call = plgpu.kernel(
        body,
        out_type=jax.ShapeDtypeStruct(output, operands[0].dtype),
        scratch_types=list(scratch),
        grid=(math.prod(grid),),
        grid_names=("program",),
        interpret=plgpu.InterpretGPUParams(detect_races=True) if interpret else None,
    )
    return call(*operands)


def unravel(index: jax.Array, shape: Shape) -> list[jax.Array]:
    """`np.unravel_index` for a traced index."""
    places = []
    for size in reversed(shape[1:]):
        index, place = split(index, size)
        places.append(place)
    return [index, *reversed(places)]


def shared(shape: Shape, dtype: str, *, tiled: bool = False) -> pl.MemoryRef:
    """A swizzled buffer. The matrix units read only tiled ones, and a copy into one must start on 8 rows."""
    tiling = [plgpu.TilingTransform((8, shape[-1]))] if tiled else []
    swizzle = plgpu.SwizzleTransform(shape[-1] * jnp.dtype(dtype).itemsize)
    return plgpu.SMEM(shape, jnp.dtype(dtype), transforms=(*tiling, swizzle))


def pad_to(array: jax.Array, shape: Shape) -> jax.Array:
    """Appends zeros along each axis."""
    return jnp.pad(array, [(0, wanted - size) for size, wanted in zip(array.shape, shape, strict=True)])
