"""Turns a plan into ONNX operators. It works on equations, so custom layers need no support of their own."""

import functools

from jdl._backend.jax_internals import called_by, source_line
from jdl._graph.nodes import Conv, Quantize
from jdl._graph.onnx_graph import Graph, UntranslatableError
from jdl._graph.op import Op
from jdl._graph.plan import Node, Opaque, Plan
from jdl.export import _integers
from jdl.export._equations import OPERATORS, REWRITES


def translate(plan: Plan, batch: int | None) -> Graph:
    graph = _Translation(plan.input, batch)
    roundings = {node.outputs[0]: node.op for node in plan.nodes if _integers.fits_a_byte(node)}
    for node in _integers.with_merged_arithmetic(plan).nodes if roundings else plan.nodes:
        if _integers.fits_a_byte(node):
            _integers.write_rounding(graph, node)
        elif isinstance(node.op, Conv) and isinstance(rounding := roundings.get(node.inputs[0]), Quantize):
            _integers.write_convolution(graph, node, rounding)
        else:
            graph.translate(node)
    return graph


class _Translation(Graph):
    def translate(self, node: Node) -> None:
        op = node.op
        if isinstance(op, Op):
            return op.to_onnx(self, node)
        if not isinstance(op, Opaque) or called_by(op.equation):
            return self.expand(op, node)
        if op.name in REWRITES:
            return self.expand(functools.partial(REWRITES[op.name], op), node)
        try:
            if op.name not in OPERATORS:
                raise UntranslatableError("jdl has no ONNX translation for it")
            return OPERATORS[op.name](self, node, op.equation.params)
        except UntranslatableError as error:
            place = f", called in {line}," if (line := source_line(op.equation)) else ""
            raise UntranslatableError(f"JAX's {op.name!r}{place} cannot be exported: {error}") from None
