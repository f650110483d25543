"""Turns a plan into ONNX operators. It works on equations, so custom layers need no support of their own."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence

from jdl._backend.jax_internals import called_by, source_line
from jdl._graph.nodes import Conv, Quantize
from jdl._graph.onnx_builder import AnyGraph, OnnxGraph, Port
from jdl._graph.onnx_graph import DynamicAxis, Translation, UntranslatableError, channels_first, plain
from jdl._graph.op import Op
from jdl._graph.plan import NCHW, Node, Opaque, Order, Plan, Value, permuted
from jdl.export import _integers
from jdl.export._equations import OPERATORS, REWRITES

OPSET = 13  # old enough for every runtime in use


def primes_beside(values: Iterable[Value], least: int = 3) -> Iterator[int]:
    """Primes that divide no length of these values. An axis that is traced with one can be recognised in any shape."""
    lengths = {length for value in values for length in value.shape if length}
    primes = (n for n in itertools.count(least) if all(n % factor for factor in range(2, n)))
    return (prime for prime in primes if all(length % prime for length in lengths))


def translated(
    plan: Plan, names: Sequence[str], dynamic_batch: bool = False, keeps_layout: bool = False, image: str = "input"
) -> OnnxGraph:
    """Names the plan's outputs. Those with four axes become NCHW, as the input does, unless `keeps_layout`."""
    batch = plan.input.shape[0]
    order_of = plain if keeps_layout else channels_first

    def label(length: int) -> int | str:
        if not dynamic_batch or length % batch:
            return length
        return "batch" if length == batch else f"{length // batch}*batch"

    def port(value: Value, order: Order) -> Port:
        return Port([*map(label, permuted(value.shape, order))], value.dtype)

    ports = {image: port(plan.input, NCHW)}
    dynamic = {batch: DynamicAxis(image, 0)} if dynamic_batch else {}
    graph = Translator(OnnxGraph(OPSET, ports=ports), dynamic)
    graph.set(plan.input, image, NCHW)
    roundings = {node.outputs[0]: node.op for node in plan.nodes if _integers.fits_a_byte(node)}
    for node in _integers.with_merged_arithmetic(plan).nodes if roundings else plan.nodes:
        if _integers.fits_a_byte(node):
            _integers.write_rounding(graph, node)
        elif isinstance(node.op, Conv) and isinstance(rounding := roundings.get(node.inputs[0]), Quantize):
            _integers.write_convolution(graph, node, rounding)
        else:
            graph.translate(node)
    outputs = dict(zip(names, plan.outputs, strict=True))
    tensors = {name: graph.get(value, order_of(value)) for name, value in outputs.items()}
    return graph.with_outputs(
        tensors, ports=ports | {name: port(each, order_of(each)) for name, each in outputs.items()}
    )


class Translator(Translation[AnyGraph]):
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
