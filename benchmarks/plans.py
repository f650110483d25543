"""A model as a list of layers, from which the benchmarks count its work and write it for other runtimes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jdl._backend import dispatch
from jdl._graph import operations
from jdl._graph.fusion import fold_batch_norm, fuse, fuse_activations
from jdl._graph.plan import Plan
from jdl._graph.recognition import recognise
from jdl._graph.tracing import Snapshot
from jdl_kernels.layers import Convolution, Layer, Reorg

Model = Callable[[jax.Array], Any]


def _recognised(model: Model, shape: Sequence[int]) -> Plan:
    with dispatch.plain_convolutions(True):
        return recognise(Snapshot(model).trace(jax.ShapeDtypeStruct(shape, np.float32))[0])


def plan_of(model: Model, shape: Sequence[int]) -> Plan:
    """As `for_inference` fuses it."""
    return fuse(_recognised(model, shape))


def plan_for_peers(model: Model, shape: Sequence[int]) -> Plan:
    """With only batch norm folded and activations fused, as the peers' own converters would have it."""
    return fuse_activations(fold_batch_norm(_recognised(model, shape)))


def convolution_flops(model: Model, shape: Sequence[int]) -> int:
    """Two for each multiply-add of a direct convolution, whatever algorithm then does the work."""
    nodes = _recognised(model, shape).nodes
    return sum(2 * math.prod(y[0].shape[:3]) * op.kernel.size for op, _, y in nodes if isinstance(op, operations.Conv))


def layers_of(plan: Plan, batch: int, dtype: str) -> list[Layer]:
    """What the plan asks of the kernels, in order, at any batch."""
    layers: list[Layer] = []
    for op, (x, *others), _ in plan.nodes:
        shape = (batch, *x.shape[1:])
        if isinstance(op, operations.Conv):
            residual = bool(others) and not op.pooled
            layers.append(Convolution(shape, op.kernel.shape, dtype, op.geometry, op.activation, residual))
        elif isinstance(op, operations.Reorg):
            layers.append(Reorg(shape, dtype, op.stride, op.layout, op.inverse))
    return layers
