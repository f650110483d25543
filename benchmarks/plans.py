"""A model as a list of layers, from which the benchmarks count its work and write it for other runtimes."""

import math
from collections.abc import Sequence

from jdl._graph import nodes
from jdl._graph.fusion import fuse, fuse_activations
from jdl._graph.plan import Plan
from jdl._graph.tracing import AnyModel, trace
from jdl_kernels.layers import Convolution, PallasLayer, Reorg


def plan_of(model: AnyModel, shape: Sequence[int]) -> Plan:
    """Returns the plan as `for_inference` fuses it."""
    return fuse(trace(model, shape))


def plan_for_peers(model: AnyModel, shape: Sequence[int]) -> Plan:
    """Returns the plan with only batch norm folded and activations fused, as the peers' own converters do."""
    return fuse_activations(trace(model, shape))


def convolution_flops(model: AnyModel, shape: Sequence[int]) -> int:
    """Counts two for each multiply-add of a direct convolution, whatever algorithm then does the work."""
    steps = trace(model, shape).nodes
    return sum(2 * math.prod(y[0].shape[:3]) * op.kernel.size for op, _, y in steps if isinstance(op, nodes.Conv))


def layers_of(plan: Plan, batch: int, dtype: str) -> list[PallasLayer]:
    """Lists the plan's convolutions and reorgs in order, at the given batch size."""
    layers: list[PallasLayer] = []
    for op, (x, *others), _ in plan.nodes:
        shape = (batch, *x.shape[1:])
        if isinstance(op, nodes.Conv):
            residual = bool(others) and not op.pooled
            layers.append(Convolution(shape, op.kernel.shape, dtype, op.geometry, op.activation, residual))
        elif isinstance(op, nodes.Reorg):
            layers.append(Reorg(shape, dtype, op.stride, op.layout, op.inverse))
    return layers
