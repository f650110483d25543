"""Folds the space-to-depth at the start of YOLOX and of early YOLOv5s into the convolution that follows it."""

import dataclasses
import functools
import math

import jax
import numpy as np

from jdl._graph.nodes import Concat, Conv, Reorg, SliceChannels
from jdl._graph.plan import Node, Opaque, Plan, Value, run_nodes
from jdl_kernels.geometry import Geometry

_MOVES = ("slice", "reshape", "transpose", "concatenate")
_MAX_CHANNELS = 4  # of the source. With more, the convolution is better off with Winograd's method.
_MAX_NODES = 32


def fold_focus(plan: Plan) -> Plan:
    """A convolution of blocks of pixels is a larger, strided one of the pixels themselves, which needs no copy."""
    return plan.rewritten(functools.partial(_folded, makers=plan.makers()))


def _folded(node: Node, makers: dict[Value, Node]) -> list[Node] | None:
    conv = node.op
    if not isinstance(conv, Conv) or (conv.geometry.groups, conv.geometry.dilation) != (1, (1, 1)):
        return None
    blocks = node.inputs[0]
    if blocks.shape[3] > 16 * _MAX_CHANNELS or not (found := _moves_before(blocks, makers)):
        return None
    source, moves = found
    if (places := _places_in_a_block(source, moves, blocks)) is None:
        return None
    side = source.shape[1] // blocks.shape[1]
    height, width, _, filters = conv.kernel.shape
    kernel = conv.kernel[:, :, places.argsort()].reshape(height, width, side, side, -1, filters).swapaxes(1, 2)
    geometry = Geometry(
        tuple(side * stride for stride in conv.geometry.strides),
        tuple((side * before, side * after) for before, after in conv.geometry.padding),
        (1, 1),
    )
    kernel = np.ascontiguousarray(kernel).reshape(side * height, side * width, -1, filters)
    return [Node(dataclasses.replace(conv, kernel=kernel, geometry=geometry), (source, *node.inputs[1:]), node.outputs)]


def _moves_before(value: Value, makers: dict[Value, Node]) -> tuple[Value, list[Node]] | None:
    """If `value` only rearranges one array, returns that array and the rearranging nodes, in order."""
    moves: dict[Value, Node] = {}
    sources = set()
    waiting = [value]
    while waiting and len(moves) <= _MAX_NODES:
        node = makers.get(value := waiting.pop())
        op = node and node.op
        if node and (isinstance(op, Concat | Reorg | SliceChannels) or (isinstance(op, Opaque) and op.name in _MOVES)):
            waiting += node.inputs if value not in moves else ()
            moves[value] = node
        else:
            sources.add(value)
    if waiting or not moves or len(sources) != 1:
        return None
    return sources.pop(), [node for value, node in makers.items() if value in moves]


def _places_in_a_block(source: Value, moves: list[Node], blocks: Value) -> np.ndarray | None:
    """If each pixel of `blocks` is a square block of `source`, returns where in its block each channel lay.

    Exporters spell this in many ways, so the nodes are run on an array of indices to see what they do.
    """
    images, height, width, channels = blocks.shape
    side = source.shape[1] // height if len(source.shape) == 4 else 0
    if side < 2 or source.shape != (images, height * side, width * side, channels / side**2):
        return None
    if source.shape[3] > _MAX_CHANNELS or source.dtype != np.float32 or math.prod(source.shape) > 1 << 24:
        return None
    numbers = np.arange(math.prod(source.shape), dtype=np.float32).reshape(source.shape)
    with jax.core.eval_context():
        moved = np.asarray(jax.jit(lambda x: run_nodes(moves, {source: x}, [blocks])[0])(numbers))
    plain = numbers.reshape(images, height, side, width, side, -1).swapaxes(2, 3).reshape(blocks.shape)
    places = moved[0, 0, 0].argsort().argsort()
    return places if np.array_equal(moved, plain[..., places]) else None
