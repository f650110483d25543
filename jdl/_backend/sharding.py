"""Runs a kernel on each device's share of the batch. XLA cannot split a kernel, and would gather it all."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
from jax.sharding import AxisType, PartitionSpec

Result = TypeVar("Result")


def _open_axes(x: jax.Array) -> dict[str, AxisType]:
    """The mesh axes that x may be split over and that no `shard_map` has taken, with their types."""
    mesh = jax.typeof(x).sharding.mesh
    axes = zip(mesh.axis_names, mesh.axis_types, strict=True)
    return {name: kind for name, kind in axes if kind != AxisType.Manual}


def is_on_a_mesh(*arrays: jax.Array) -> bool:
    return any(jax.typeof(x).sharding.mesh.shape[name] > 1 for x in arrays for name in _open_axes(x))


def reshape_images(x: jax.Array, *shape: int) -> jax.Array:
    """Gives each image a new shape. On an explicit mesh JAX cannot always tell that the batch stays split."""
    sharding = jax.typeof(x).sharding
    kept = sharding.update(spec=PartitionSpec(sharding.spec[0])) if any(sharding.spec) else None
    return jax.lax.reshape(x, (x.shape[0], *shape), out_sharding=kept)


def per_shard(
    function: Callable[..., Result], *arrays: jax.Array, batched: Sequence[int] = (0,), check_vma: bool = True
) -> Result:
    """Runs a function that treats each image by itself. The arrays that are not `batched` are weights."""
    x = next((arrays[index] for index in batched if is_on_a_mesh(arrays[index])), None)
    if x is None:
        return function(*arrays)
    sharding = jax.typeof(x).sharding
    axes = _open_axes(x)
    if AxisType.Explicit in axes.values():
        batch = PartitionSpec(sharding.spec[0])
        split = sharding.update(spec=batch)
        arrays = tuple(jax.reshard(array, split) if i in batched else array for i, array in enumerate(arrays))
    else:  # The type does not say how x is split, so this assumes that the batch is.
        devices = math.prod(sharding.mesh.shape[name] for name in axes)
        batch = PartitionSpec(None if len(x) % devices else tuple(axes))
    specs = tuple(batch if index in batched else PartitionSpec() for index in range(len(arrays)))
    mapped = jax.shard_map(
        function, mesh=sharding.mesh, in_specs=specs, out_specs=batch, axis_names=set(axes), check_vma=check_vma
    )
    return mapped(*arrays)


def mesh_of(*arrays: jax.Array) -> contextlib.AbstractContextManager[object]:
    """Enters the explicit mesh that the arrays lie on, if any: the caller need not have set it."""
    mesh = next((jax.typeof(x).sharding.mesh for x in arrays if AxisType.Explicit in _open_axes(x).values()), None)
    return contextlib.nullcontext() if mesh is None else jax.sharding.use_abstract_mesh(mesh)


def replicated_result(function: Callable[..., Result], *arrays: jax.Array) -> Result:
    """Returns `function(*arrays)`, with XLA choosing how to split it. On explicit axes JAX refuses most gathers."""
    with mesh_of(*arrays):
        if axes := jax.sharding.get_abstract_mesh().explicit_axes:
            return jax.sharding.auto_axes(function, axes=axes, out_sharding=PartitionSpec())(*arrays)
        return function(*arrays)


def varying_alike(operands: Sequence[jax.Array]) -> list[jax.Array]:
    """Under shard_map, marks shared weights as varying; the transpose of that sums their gradients."""
    varying = [jax.typeof(operand).manual_axis_type.varying for operand in operands]
    every = frozenset().union(*varying)
    return [
        operand if own == every else jax.lax.pcast(operand, tuple(every - own), to="varying")
        for operand, own in zip(operands, varying, strict=True)
    ]
