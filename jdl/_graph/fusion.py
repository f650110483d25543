"""Rewrites that merge the nodes after a convolution into it. Each keeps the plan's result."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Hashable

import numpy as np

from jdl._graph.nodes import OPS, Activate, Add, Conv, MaxPool, NativeEquation, SliceChannels
from jdl._graph.plan import ARITHMETIC, Node, Opaque, Plan, Value, constant, is_per_channel
from jdl._graph.recognition import recognise_arrays
from jdl_kernels.cpu import ACTIVATIONS, CACHE_LINE

# A rule takes a convolution, its node and the only reader of its output. It returns their fused op, or None.
Rule = Callable[[Conv, Node, Node], Conv | None]

_WEIGHTS = ("kernel", "scale", "bias")
_HOMOGENEOUS = ("linear", "leaky", "relie", "relu")
_MONOTONIC = (*_HOMOGENEOUS, "relu6")  # a maximum can be taken before these or after


def fuse(plan: Plan) -> Plan:
    """Merges activations, pools and residuals into the convolutions before them."""
    return merge_siblings(fuse_residuals(fuse_pools(fuse_activations(plan))))


def fuse_arrays(plan: Plan) -> Plan:
    """Finds the ops of any rank that the CPU kernels have, and then the single equations that they can run."""
    plan = recognise_arrays(fuse_shifts(plan), [op for op in OPS if op.on_arrays])
    return recognise_arrays(fuse_residuals(fuse_activations(fold_batch_norm(plan))), [NativeEquation])


def fold_batch_norm(plan: Plan) -> Plan:
    """Folds every per-channel shift and scale into the convolution before it."""

    def rule(conv: Conv, node: Node, reader: Node) -> Conv | None:
        if not isinstance(reader.op, Opaque) or reader.op.name not in ARITHMETIC:
            return None
        [output] = node.outputs
        name = reader.op.name
        first, second = reader.inputs if reader.inputs[0] is output or name in ("sub", "div") else reader.inputs[::-1]
        if first is not output or not is_per_channel(second):
            return None
        # A positive factor commutes with a rectifier. HGNet scales each of its ReLUs.
        commutes = name in ("mul", "div") and conv.activation in _HOMOGENEOUS and (second.constant > 0).all()
        if not _is_bare(dataclasses.replace(conv, activation="linear") if commutes else conv, node):
            return None
        if (reader.outputs[0].shape, reader.outputs[0].dtype) != (output.shape, output.dtype):
            return None
        vector = second.constant.reshape(-1).astype(float)
        if name in ("add", "sub"):
            return dataclasses.replace(conv, bias=conv.bias + (vector if name == "add" else -vector))
        with np.errstate(all="ignore"):
            factor = vector if name == "mul" else 1 / vector
        if not np.isfinite(factor).all():
            return None
        return dataclasses.replace(conv, scale=conv.scale * factor, bias=conv.bias * factor)

    return _absorb_readers(plan, rule)


def fuse_activations(plan: Plan) -> Plan:
    def rule(conv: Conv, node: Node, reader: Node) -> Conv | None:
        if isinstance(reader.op, Activate) and reader.op.name in ACTIVATIONS and _is_bare(conv, node):
            return dataclasses.replace(conv, activation=reader.op.name)
        return None

    return _absorb_readers(plan, rule)


def fuse_pools(plan: Plan) -> Plan:
    """Takes a 2x2 maximum at stride 2 before the full map is written."""

    def rule(conv: Conv, node: Node, reader: Node) -> Conv | None:
        pool = reader.op
        if not isinstance(pool, MaxPool) or (pool.window, pool.geometry.strides) != ((2, 2), (2, 2)):
            return None
        halved = tuple(side // 2 for side in node.outputs[0].shape[1:3])
        unpadded = not any(before for before, _ in pool.geometry.padding) and reader.outputs[0].shape[1:3] == halved
        plain = conv.activation in _MONOTONIC and not conv.pooled and len(node.inputs) == 1
        return dataclasses.replace(conv, pooled=True) if unpadded and plain and conv.geometry.groups == 1 else None

    return _absorb_readers(plan, rule)


def fuse_residuals(plan: Plan) -> Plan:
    return _absorb_readers(
        plan, lambda conv, node, reader: conv if isinstance(reader.op, Add) and len(node.inputs) == 1 else None
    )


def fuse_shifts(plan: Plan) -> Plan:
    """Makes a per-channel constant that is added after an activation the convolution's residual."""
    uses = plan.uses()
    makers = {node.outputs[0]: node for node in plan.nodes if isinstance(node.op, Conv) and len(node.inputs) == 1}

    def fused(node: Node) -> list[Node] | None:
        if not isinstance(node.op, Opaque) or node.op.name != "add":
            return None
        y, shift = sorted(node.inputs, key=is_per_channel)
        if y not in makers or uses[y] > 1 or not is_per_channel(shift) or y.shape != node.outputs[0].shape:
            return None
        conv, [x], _ = makers[y]
        return [Node(conv, (x, constant(np.broadcast_to(shift.constant, y.shape))), node.outputs)]

    return plan.rewritten(fused)


def merge_siblings(plan: Plan) -> Plan:
    """Makes one convolution of the narrow ones that read the same map, as a head's often do.

    Each alone would fill only part of a vector, and read the whole map again.
    """
    families: dict[Hashable, list[Node]] = collections.defaultdict(list)
    for node in plan.nodes:
        conv = node.op
        if not isinstance(conv, Conv) or len(node.inputs) > 1 or conv.geometry.groups > 1:
            continue
        # Those with a window also share the work of transforming or gathering their input.
        if len(conv.bias) < CACHE_LINE * min(len(conv.kernel), 2):
            settings = conv.kernel.shape[:2], conv.geometry, conv.precision, conv.activation, conv.pooled
            families[node.inputs[0], *settings].append(node)
    merged = {siblings[0].outputs: _merged(siblings) for siblings in families.values() if len(siblings) > 1}
    slices = {node.outputs: [node] for nodes in merged.values() for node in nodes[2:]}
    return plan.rewritten(lambda node: merged.get(node.outputs, [])[:2] or slices.get(node.outputs))


def _merged(siblings: list[Node]) -> list[Node]:
    kernel, scale, bias = (np.concatenate([getattr(node.op, name) for node in siblings], -1) for name in _WEIGHTS)
    conv, inputs, [first] = siblings[0]
    assert isinstance(conv, Conv)
    ends = [0, *itertools.accumulate(node.outputs[0].shape[3] for node in siblings)]
    whole = (Value((*first.shape[:3], ends[-1]), first.dtype),)
    parts = zip(siblings, itertools.pairwise(ends), strict=True)
    return [
        Node(dataclasses.replace(conv, kernel=kernel, scale=scale, bias=bias), inputs, whole),
        *(Node(SliceChannels(*channels), whole, node.outputs) for node, channels in parts),
    ]


def _is_bare(conv: Conv, node: Node) -> bool:
    return conv.activation == "linear" and not conv.pooled and len(node.inputs) == 1


def _absorb_readers(plan: Plan, rule: Rule) -> Plan:
    """Applies a rule everywhere. The fused node takes the reader's place, where its other inputs are ready."""
    uses = plan.uses()
    nodes: dict[int, Node] = {}
    convolutions: dict[Value, tuple[int, Conv]] = {}
    for position, node in enumerate(plan.nodes):
        for value in reversed(node.inputs):
            if value not in convolutions or uses[value] > 1:
                continue
            at, conv = convolutions[value]
            if fused := rule(conv, nodes[at], node):
                others = [other for other in node.inputs if other is not value and other.constant is None]
                node = Node(fused, (*nodes.pop(at).inputs, *others), node.outputs)
                break
        nodes[position] = node
        if isinstance(node.op, Conv):
            convolutions[node.outputs[0]] = position, node.op
    return plan.with_nodes(list(nodes.values()))
