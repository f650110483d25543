"""Writes the QLinear operators, and those that ONNX Runtime fuses, as the plain operators that they are made of."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jdl._base.errors import JdlError
from jdl._graph.onnx_builder import Editor, OnnxNode
from jdl._imported.graph import Graph, blaming
from jdl._imported.operators import SWAP_LAST_AXES, integer_type, require

_BLOCKED = "com.microsoft.nchwc."  # operators on channels that ONNX Runtime has put in blocks
_ACTIVATION_ATTRIBUTES = {"HardSigmoid": ("alpha", "beta"), "LeakyRelu": ("alpha",)}


def without_compounds(graph: Graph) -> Graph:
    editor = Editor(graph)
    for node in graph.nodes:
        if node.op not in COMPOUNDS or _shows_blocks(graph, node):
            editor.nodes.append(node)
            continue
        with blaming(graph.path, node):
            parts = _Parts(editor, node)
            inspect.signature(COMPOUNDS[node.op]).bind(parts, *node.inputs, **node.attributes)
            COMPOUNDS[node.op](parts, *node.inputs, **node.attributes)
        editor.nodes[-1] = editor.nodes[-1]._replace(outputs=node.outputs)
    return editor.finished()


def _shows_blocks(graph: Graph, node: OnnxNode) -> bool:
    """jdl leaves the channels as they are, which is right so long as no other operator sees the blocks."""
    is_blocked = node.op.startswith(_BLOCKED) and node.op != f"{_BLOCKED}ReorderOutput"
    return is_blocked and not all(reader.op.startswith(_BLOCKED) for reader in graph.readers[node.outputs[0]])


class _Parts:
    """Adds the parts of one node. The last that is added gives the node's result."""

    def __init__(self, editor: Editor[Graph], node: OnnxNode) -> None:
        self.editor = editor
        self._node = node

    def add(self, op: str, *inputs: Any, **attributes: Any) -> str:
        while isinstance(inputs[-1], str) and not inputs[-1]:
            inputs = inputs[:-1]
        return self.editor.add(op, *inputs, name=f"{self._node.name}/{op}", **attributes)

    def main(self, op: str, *inputs: Any, **attributes: Any) -> str:
        """Adds the part that keeps the node's name."""
        output = self.add(op, *inputs, **attributes)
        self.editor.nodes[-1] = self.editor.nodes[-1]._replace(name=self._node.name)
        return output

    def floats(self, x: str, scale: str, zero: str = "", *, axis: int = 1) -> str:
        return self.add("DequantizeLinear", x, scale, zero, axis=axis)

    def integers(self, y: str, scale: str, zero: str, like: str) -> str:
        """Without a zero point, the result has the type of the integers `like`."""
        return self.add("QuantizeLinear", y, scale, zero or np.zeros((), self._dtype_of(like)))

    def _dtype_of(self, name: str) -> np.dtype | str:
        constants = self.editor.constants
        for node in reversed(self.editor.nodes):
            if name in node.outputs and node.op == "QuantizeLinear":
                zero = constants[node.inputs[2]] if node.inputs[2:] else None
                return integer_type(zero, node.attributes.get("output_dtype", 0))[0]
            name = node.inputs[0] if name in node.outputs else name
        if name not in constants:
            raise JdlError("it has no zero point, and nothing else tells whether its integers are signed")
        return constants[name].dtype

    def spatial(self, op: str, x: str, *others: str, channels_last: int = 0, **attributes: Any) -> str:
        x = self.add("Transpose", x, perm=[0, 3, 1, 2]) if channels_last else x
        y = self.main(op, x, *others, **attributes)
        return self.add("Transpose", y, perm=[0, 2, 3, 1]) if channels_last else y


def _unary(op: str, p: _Parts, x: str, scale: str, zero: str, y_scale: str, y_zero: str = "", **options: Any) -> str:
    return p.integers(p.spatial(op, p.floats(x, scale, zero), **options), y_scale, y_zero, x)


def _binary(op: str, p: _Parts, a: str, a_scale: str, a_zero: str, b: str, b_scale: str, b_zero: str, *y: str) -> str:
    result = p.main(op, p.floats(a, a_scale, a_zero, axis=-2), p.floats(b, b_scale, b_zero, axis=-1))
    return p.integers(result, y[0], "".join(y[1:]), a)


def _conv(p: _Parts, *inputs: str, **options: Any) -> str:
    x, x_scale, x_zero, kernel, kernel_scale, kernel_zero, y_scale, y_zero, *bias = inputs
    weights = [p.floats(kernel, kernel_scale, kernel_zero, axis=0)]
    weights += [p.floats(each, p.add("Mul", x_scale, kernel_scale), axis=0) for each in bias]
    return p.integers(p.spatial("Conv", p.floats(x, x_scale, x_zero), *weights, **options), y_scale, y_zero, x)


def _gemm(p: _Parts, *inputs: str, **options: Any) -> str:
    a, a_scale, a_zero, b, b_scale, b_zero, c, y_scale, y_zero = inputs + ("",) * (9 - len(inputs))
    factors = p.floats(a, a_scale, a_zero), p.floats(b, b_scale, b_zero, axis=0 if options.get("transB") else 1)
    bias = c and p.floats(c, p.add("Mul", a_scale, b_scale), axis=-1)
    y = p.main("Gemm", *factors, bias, **options, beta=options.get("alpha", 1.0))
    return p.integers(y, y_scale, y_zero, a) if y_scale else y


def _concat(p: _Parts, y_scale: str, y_zero: str, *inputs: str, axis: int) -> str:
    xs = [p.floats(*inputs[at : at + 3]) for at in range(0, len(inputs), 3)]
    return p.integers(p.main("Concat", *xs, axis=axis), y_scale, y_zero, inputs[0])


def _where(p: _Parts, condition: str, *inputs: str) -> str:
    y = p.main("Where", condition, p.floats(*inputs[:3]), p.floats(*inputs[3:6]))
    return p.integers(y, inputs[6], inputs[7], inputs[0])


def _softmax(p: _Parts, *inputs: str, opset: int, axis: int = -1) -> str:
    require(axis == -1 or (opset < 13) == (p.editor.graph.opset < 13), "another opset than the file's")
    return _unary("Softmax", p, *inputs, axis=axis)


def _matmul_to_float(
    p: _Parts, a: str, b: str, a_scale: str, b_scale: str, a_zero: str = "", b_zero: str = "", bias: str = ""
) -> str:
    product = p.add("Cast", p.main("MatMulInteger", a, b, a_zero, b_zero), to=1)
    y = p.add("Mul", product, p.add("Mul", a_scale, b_scale))
    return p.add("Add", y, bias) if bias else y


def _dynamic_matmul(p: _Parts, a: str, b: str, b_scale: str, b_zero: str = "", bias: str = "") -> str:
    integers, scale, zero = p.editor.add_with_outputs(3, "DynamicQuantizeLinear", a)
    return _matmul_to_float(p, integers, b, scale, b_scale, zero, b_zero, bias)


def _fused_matmul(
    p: _Parts, a: str, b: str, *, alpha: float = 1, transA: int = 0, transB: int = 0, **batch_axes: int
) -> str:
    require(not any(batch_axes.values()), "transposing the batch axes")
    y = p.main("MatMul", p.add(SWAP_LAST_AXES, a) if transA else a, p.add(SWAP_LAST_AXES, b) if transB else b)
    return y if alpha == 1 else p.add("Mul", y, np.float32(alpha))


def _fused_conv(
    p: _Parts, *inputs: str, activation: str = "", activation_params: Sequence[float] = (), **options: Any
) -> str:
    y = p.main("Conv", *inputs[:3], **options)
    y = p.add("Add", y, inputs[3]) if inputs[3:] else y
    if names := _ACTIVATION_ATTRIBUTES.get(activation):
        return p.add(activation, y, **dict(zip(names, activation_params, strict=True)))
    return p.add(activation, y, *map(np.float32, activation_params)) if activation else y


def _quick_gelu(p: _Parts, x: str, *, alpha: float = 1.702) -> str:
    return p.main("Mul", x, p.add("Sigmoid", x if alpha == 1 else p.add("Mul", x, np.float32(alpha))))


def _reordered(perm: list[int], p: _Parts, x: str, *, channels_last: int = 0, channels: int = 0) -> str:
    return p.main("Transpose", x, perm=perm) if channels_last else p.main("Identity", x)


def _renamed(op: str, p: _Parts, *inputs: str, **options: Any) -> str:
    return p.main(op, *inputs, **options)


_OF_MICROSOFT: dict[str, Callable[..., str]] = {
    **{
        f"QLinear{op}": functools.partial(_unary, op)
        for op in ("AveragePool", "GlobalAveragePool", "LeakyRelu", "ReduceMean", "Sigmoid")
    },
    **{f"QLinear{op}": functools.partial(_binary, op) for op in ("Add", "Mul")},
    **{op: functools.partial(_renamed, op) for op in ("DequantizeLinear", "QuantizeLinear")},
    **{
        f"nchwc.{op}": functools.partial(_renamed, op)
        for op in ("AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool")
    },
    "nchwc.ReorderInput": functools.partial(_reordered, [0, 3, 1, 2]),
    "nchwc.ReorderOutput": functools.partial(_reordered, [0, 2, 3, 1]),
    "DynamicQuantizeMatMul": _dynamic_matmul,
    "FusedConv": _fused_conv,
    "FusedMatMul": _fused_matmul,
    "MatMulIntegerToFloat": _matmul_to_float,
    "QGemm": _gemm,
    "QLinearConcat": _concat,
    "QLinearConv": _conv,
    "QLinearSoftmax": _softmax,
    "QLinearWhere": _where,
    "QuickGelu": _quick_gelu,
}
COMPOUNDS: dict[str, Callable[..., str]] = {
    "QLinearConv": _conv,
    "QLinearMatMul": functools.partial(_binary, "MatMul"),
    **{f"com.microsoft.{op}": function for op, function in _OF_MICROSOFT.items()},
}
