"""Replaces a quantised file's integers by floats that are rounded to the same levels.

Those have gradients, and a convolution between them is one of jdl's layers. Each node on integers stays in the graph
beside its replacement, and is pruned unless something that has no replacement still reads it.
"""

from typing import NamedTuple

import numpy as np

from jdl._base.errors import JdlError
from jdl._graph.onnx_builder import Editor, OnnxNode
from jdl._imported.graph import Graph, blaming
from jdl._imported.operators import DYNAMIC_FAKE_QUANTIZE, FAKE_QUANTIZE, integer_type
from jdl._imported.rounding import MOVES
from jdl._imported.simplifying import folded

_INTEGER_TYPES = {(0, 255): 2, (-128, 127): 3}


class IntegerGrid(NamedTuple):
    """The attributes of a FakeQuantize node."""

    scale: tuple[float, ...]
    zero: tuple[int, ...]
    low: int
    high: int
    axis: int


def with_rounded_floats(graph: Graph) -> Graph:
    if not any(node.op in ("QuantizeLinear", "DynamicQuantizeLinear") for node in graph.nodes):
        return graph
    graph = folded(graph, keep="DequantizeLinear")
    rewriter = _Rewriter(graph)
    for node in graph.nodes:
        with blaming(graph.path, node):
            rewriter.visit(node)
    return rewriter.editor.finished()


class _Rewriter:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.editor = Editor(graph)
        self._floats: dict[str, str] = {}  # what each integer value stands for
        self._levels: dict[str, IntegerGrid] = {}  # of each float value that is known to be rounded
        self._aliases: dict[str, str] = {}
        self._done = set[str]()  # the values that a replacement has made already
        self._rounded: dict[tuple[str, IntegerGrid | None], str] = {}  # the output of each rounding, by its input

    def visit(self, node: OnnxNode) -> None:
        if node.outputs[0] in self._done:
            return
        node = node._replace(inputs=tuple(self._aliases.get(name, name) for name in node.inputs))
        if node.op == "QuantizeLinear" and (levels := self._levels_of(node)):
            self._quantize(node, levels)
        elif node.op == "DequantizeLinear" and self._undoes(node, self._levels.get(self._float_of(node.inputs[0]))):
            self._alias(node, self._floats[node.inputs[0]])
        elif node.op in ("ConvInteger", "MatMulInteger") and self._dynamic_product(node):
            return
        elif node.op == "Conv":
            self._convolve(node)
        elif levels := self._shared_levels([*map(self._float_of, _data_of(node))]):
            self._on_integers(node, levels)
        else:
            self._append(node)

    def _float_of(self, name: str) -> str:
        return self._floats.get(name, "")

    def _shared_levels(self, names: list[str]) -> IntegerGrid | None:
        first, *others = [*map(self._levels.get, names)] or [None]
        return first if first and len(first.scale) == 1 and all(each == first for each in others) else None

    def _append(self, node: OnnxNode) -> None:
        self.editor.nodes.append(node)
        if _only_moves(node) and (levels := self._shared_levels(_data_of(node))):
            self._levels |= dict.fromkeys(node.outputs, levels)

    def _keep(self, node: OnnxNode) -> None:
        """Keeps a node on integers under a new name, since its replacement takes the old one."""
        self.editor.nodes.append(node._replace(name=self.editor.names.new(f"{node.name}/integers")))

    def _alias(self, node: OnnxNode, value: str) -> None:
        if node.outputs[0] in self.graph.outputs:
            self.editor.nodes.append(OnnxNode(node.name, "Identity", (value,), node.outputs, {}))
        self._aliases[node.outputs[0]] = value

    def _levels_of(self, node: OnnxNode) -> IntegerGrid | None:
        """None if they are not constant, or differ along several axes. Only QuantizeLinear's have a range."""
        if not all(name in self.graph.constants for name in node.inputs[1:]) or node.attributes.get("block_size"):
            return None
        scale, *zero = (self.graph.constants[name] for name in node.inputs[1:])
        if scale.ndim > 1:
            return None
        low = high = 0
        if node.op == "QuantizeLinear":
            _, low, high = integer_type(zero[0] if zero else None, node.attributes.get("output_dtype", 0))
        zeros = np.broadcast_to(zero[0].ravel() if zero else 0, scale.size)
        axis = node.attributes.get("axis", 1) if scale.size > 1 else 0
        return IntegerGrid(tuple(scale.ravel().tolist()), tuple(zeros.tolist()), low, high, axis)

    def _undoes(self, node: OnnxNode, levels: IntegerGrid | None) -> bool:
        own = self._levels_of(node) if levels and node.op == "DequantizeLinear" else None
        return bool(own and levels and own._replace(low=levels.low, high=levels.high) == levels)

    def _quantize(self, node: OnnxNode, levels: IntegerGrid) -> None:
        if not all(0 < each < np.inf for each in levels.scale):
            raise JdlError("its scale must be finite and above zero")
        self._keep(node)
        x = node.inputs[0]
        if self._levels.get(x) != levels:
            # With the file's name for the result, a comparison can find it in ONNX Runtime.
            readers = self.graph.readers[node.outputs[0]]
            output = next((each.outputs[0] for each in readers if self._undoes(each, levels)), "")
            x = self._round(x, levels, node.name, output)
        self._floats[node.outputs[0]] = x

    def _round(self, x: str, levels: IntegerGrid | None, name: str, output: str = "") -> str:
        """Without levels, they follow from the range of x."""
        if (x, levels) not in self._rounded:
            output = output or self.editor.names.new(f"{name}/rounded")
            op, attributes = (FAKE_QUANTIZE, levels._asdict()) if levels else (DYNAMIC_FAKE_QUANTIZE, {})
            self.editor.nodes.append(OnnxNode(name, op, (x,), (output,), attributes))
            self._rounded[x, levels] = output
            self._done.add(output)
            if levels:
                self._rounded[output, levels] = output
                self._levels[output] = levels
        return self._rounded[x, levels]

    def _on_integers(self, node: OnnxNode, levels: IntegerGrid) -> None:
        """Does the same to the floats that the integers stand for."""
        if node.op == "Cast":
            self.editor.nodes.append(node)
            if node.attributes.get("to") == _INTEGER_TYPES.get((levels.low, levels.high)):
                self._floats[node.outputs[0]] = self._floats[node.inputs[0]]
            return
        inputs = [self._floats.get(name, name) for name in node.inputs]
        if node.op == "Pad":
            inputs[2:3] = ["".join(inputs[2:3]) or self.editor.constant(f"{node.name}/zero", np.int8(0))]
        for at in {"Clip": range(1, len(inputs)), "Pad": [2]}.get(node.op, ()):
            if inputs[at] in self.editor.constants:
                steps = self.editor.constants[inputs[at]].astype(np.float32) - levels.zero[0]
                inputs[at] = self.editor.constant(f"{node.name}/value", steps * np.float32(levels.scale[0]))
            elif inputs[at]:
                self.editor.nodes.append(node)
                return
        self._keep(node)
        outputs = tuple(self.editor.names.new(f"{name}/float") for name in node.outputs)
        self._append(node._replace(inputs=tuple(inputs), outputs=outputs))
        if not _only_moves(node):
            outputs = (self._round(outputs[0], levels, self.editor.names.new(f"{node.name}/round")),)
        self._floats |= zip(node.outputs, outputs, strict=True)

    def _convolve(self, node: OnnxNode) -> None:
        """A predictor multiplies integers where both operands come straight from a rounding."""
        levels = self._shared_levels([node.inputs[0]])
        maker = self.graph.makers.get(node.inputs[1])
        is_stored = maker and maker.op == "DequantizeLinear" and maker.inputs[0] in self.graph.constants
        if levels and maker and is_stored and (own := self._levels_of(maker)) and own.axis == 0:
            steps = self.graph.constants[maker.inputs[0]].T.astype(np.float32) - own.zero
            if min(own.scale) > 1e-30 and np.array_equal(steps, steps.round().clip(-128, 127)):
                x = self._round(node.inputs[0], levels, self.editor.names.new(f"{node.name}/round"))
                attributes = {**node.attributes, "kernel_scale": own.scale}
                node = node._replace(inputs=(x, *node.inputs[1:]), attributes=attributes)
        self.editor.nodes.append(node)

    def _dynamic_product(self, node: OnnxNode) -> bool:
        """Replaces Mul(Cast(product of integers), Mul(one scale, the other)) by a product of floats, if it is that."""
        graph = self.graph
        cast = graph.only_reader(node.outputs[0])
        scaling = graph.only_reader(cast.outputs[0]) if cast and cast.op == "Cast" else None
        if not cast or cast.attributes.get("to") != 1 or not scaling or scaling.op != "Mul":
            return False
        both = graph.makers.get(scaling.inputs[scaling.inputs[0] == cast.outputs[0]])
        if not both or both.op != "Mul":
            return False
        zeros = (*node.inputs[2:], "", "")
        for scales in (both.inputs, both.inputs[::-1]):
            first, second = (self._operand(node, at, scales[at], zeros[at]) for at in range(2))
            if first is not None and second is not None:
                op = node.op.removesuffix("Integer")
                self.editor.nodes.append(OnnxNode(node.name, op, (first, second), scaling.outputs, node.attributes))
                self._done.update(cast.outputs, scaling.outputs)
                return True
        return False

    def _operand(self, node: OnnxNode, at: int, scale: str, zero: str) -> str | None:
        """The floats that an input of a product of integers stands for, if this is its scale."""
        constants = self.graph.constants
        name = node.inputs[at]
        maker = self.graph.makers.get(name)
        if maker and maker.op == "DynamicQuantizeLinear" and maker.outputs == (name, scale, zero):
            x = self._aliases.get(maker.inputs[0], maker.inputs[0])
            return self._round(x, None, self.editor.names.new(f"{maker.name}/round"))
        if not at or not all(each in constants for each in (name, scale, zero) if each):
            return None
        weights = constants[name]
        # The scale multiplies the result, so it may vary only along the result's channels.
        axis, after = (0, weights.ndim - 2) if node.op == "ConvInteger" else (-1, 0)
        if constants[scale].size > 1 and constants[scale].shape[::-1][after:][:1] != (constants[scale].size,):
            return None
        if zero and constants[zero].ndim > 1:
            return None
        flat = constants[scale].ravel()
        return self.editor.add("DequantizeLinear", name, flat, *filter(None, [zero]), axis=axis)


def _data_of(node: OnnxNode) -> list[str]:
    """The inputs whose values a node passes on, if it is one that can work on integers or on their floats alike."""
    if node.op not in (*MOVES, "Cast", "Clip", "Pad"):
        return []
    return list(node.inputs if node.op == "Concat" else node.inputs[:1])


def _only_moves(node: OnnxNode) -> bool:
    return node.op in MOVES and (node.op not in ("Resize", "Upsample") or node.attributes.get("mode") != "linear")
