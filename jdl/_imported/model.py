"""The NNX module that an ONNX or a Caffe file becomes."""

import dataclasses
import functools
import json
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jdl._base import checks
from jdl._base.detector import DetectorSpec, ModelInfo
from jdl._base.errors import ShapeError
from jdl._imported.evidence import Evidence
from jdl._imported.graph import Graph, Input, blaming
from jdl._imported.integers import check_integers
from jdl._imported.modules import Weights, constants_of, module_of
from jdl._imported.operators import Layout, OnnxOperator
from jdl._imported.probing import is_layer
from jdl._imported.recognition import detector_spec, why_no_detector
from jdl._imported.running import input_value, run_node
from jdl._imported.steps import NodeGroup, steps_of
from jdl._imported.storing import to_json
from jdl._imported.values import Batched, Stack, Value, joined, stacked
from jdl._modules.model import Model


class FrozenGraph:
    """What is fixed in a model: its graph without the values of its weights, in steps."""

    def __init__(self, graph: Graph) -> None:
        self.steps = steps_of(graph)
        weights = [name for step in self.steps for name in step.weights.values()]
        self.weights = frozenset(weights)
        blanks = {name: np.broadcast_to(np.float32(1), graph.constants[name].shape) for name in weights}
        self.graph = graph.replace(constants={**graph.constants, **blanks})

    @functools.cached_property
    def body(self) -> frozenset[str]:
        """The values that lead to a convolution with weights. The others decode boxes."""
        inputs = [node.inputs[0] for node in self.graph.nodes if node.op == "Conv" and is_layer(self.graph, node)]
        return frozenset(name for node in self.graph.behind(inputs) for name in node.outputs)

    @functools.cached_property
    def _text(self) -> str:
        return json.dumps(to_json(self.graph, self.weights), sort_keys=True)

    # Two loads of one file then share their compiled code, and their trees match.
    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, FrozenGraph) and self._text == other._text)

    def __hash__(self) -> int:
        return hash(self._text)

    def __repr__(self) -> str:
        return f"<the {len(self.steps)} steps of {self.graph.path}>"


class ImportedModel(Model):
    """Takes NHWC images, and returns the file's outputs in the file's order and layout.

    Attributes:
        layers: the module of each node that has weights, by the node's name.
        input_shape: (height, width, channels).
        output_names: the file's names for what the model returns.
        detector_spec: None if jdl was not told how the outputs become boxes.
        why_no_detector: then says what to do about that.
        class_names: the names of the classes, or None.
    """

    def __init__(
        self, graph: Graph, class_names: Sequence[str] | None = None, evidence: Evidence | None = None
    ) -> None:
        """`evidence` is that of the same nodes, if the caller has it already."""
        evidence = evidence or Evidence(graph)
        check_integers(graph, evidence.values)
        self.detector_spec: DetectorSpec | None = detector_spec(graph, evidence)
        self.why_no_detector = None if self.detector_spec else why_no_detector(evidence)
        self.program = FrozenGraph(graph)
        self.input_shape = graph.input.shape
        self.output_names = graph.outputs
        self.class_names = None if class_names is None else tuple(class_names)
        self.deterministic = True
        modules = {}
        rngs = nnx.Rngs(0)
        for step in self.program.steps:
            if step.weights:
                with blaming(graph.path, step.node):
                    modules[key_of(step)] = module_of(step, graph.constants, rngs)
        self.layers = nnx.Dict(modules)
        self.eval()

    def __call__(self, x: jax.Array) -> tuple[jax.Array, ...]:
        graph = self.program.graph
        values, runs = self.values(x)
        names = graph.outputs if self.deterministic else graph.logits or graph.outputs
        outputs = (joined(values[name], runs) for name in names)
        images = runs * (self.input_for(len(x)).batch or 1)
        return tuple(y if images == len(x) else y[: len(y) * len(x) // images] for y in outputs)

    def model_info(self) -> ModelInfo:
        spec = self.detector_spec
        shape = spec.input_shape if spec else self.input_shape
        return ModelInfo(spec, self.class_names, shape, None if spec else self.why_no_detector, has_file_layout=True)

    def set_view(self, deterministic: bool | None = None) -> None:
        """Lets `nnx.view` choose the mode."""
        if deterministic is not None:
            self.deterministic = deterministic

    def input_for(self, images: int) -> Input:
        """A file with a dynamic batch gets the whole batch, but a detector's images must not influence each other."""
        given = self.program.graph.input
        return given._replace(batch=images) if given.batch is None and self.detector_spec is None else given

    def values(self, x: jax.Array) -> tuple[dict[str, Value], int]:
        """Returns every step's outputs by name, and the number of runs."""
        graph = self.program.graph
        x = self._checked(x)
        image, runs = input_value(x, self.input_for(len(x)))
        values: dict[str, Value] = {"": None, **graph.constants, graph.input.name: image}
        for step in self.program.steps:
            with jax.named_scope(step.node.name):
                results = run_step(graph, step, self.module_of(step), values, runs)
                if x.dtype.itemsize < 4 and step.node.outputs[0] in self.program.body:
                    results = [_narrowed(each, x.dtype) for each in results]
            values |= {name: each for name, each in zip(step.node.outputs, results, strict=True) if name}
        return values, runs

    def module_of(self, step: NodeGroup) -> nnx.Module | None:
        return self.layers[key_of(step)] if step.weights else None

    def graph(self) -> Graph:
        """The graph with the weights that the model has now."""
        constants = dict(self.program.graph.constants)
        for step in self.program.steps:
            if (module := self.module_of(step)) is not None:
                constants |= constants_of(step, module)
        return self.program.graph.replace(constants=constants)

    def _checked(self, x: jax.Array) -> jax.Array:
        graph = self.program.graph
        x = checks.floats(graph.path, "x", x, "NHWC")
        height, width, channels = graph.input.shape
        if not len(x) or x.shape[3] != channels or not (graph.input.any_size or x.shape[1:3] == (height, width)):
            size = "H, W" if graph.input.any_size else f"{height}, {width}"
            raise ShapeError(f"{graph.path}: is made for an NHWC input of [N, {size}, {channels}], not {list(x.shape)}")
        return x


def _narrowed(value: Value, dtype: np.dtype) -> Value:
    """Undoes the promotion that a float32 constant causes, so that the rest of the network keeps its 16 bits."""
    is_promoted = isinstance(value, Batched) and value.array.dtype == jnp.float32
    return dataclasses.replace(value, array=value.array.astype(dtype)) if is_promoted else value


def key_of(step: NodeGroup) -> str:
    """The step's key in `layers`, whose entries are its attributes."""
    name = step.node.name
    return f"node {name}" if name.startswith("_") or hasattr(nnx.Dict, name) else name


def run_step(
    graph: Graph, step: NodeGroup, module: nnx.Module | None, values: dict[str, Value], runs: int
) -> list[Value]:
    node = step.node
    if module is not None and not isinstance(module, Weights):
        call = OnnxOperator(lambda x: module(x), Layout.CHANNELS_LAST)
        return run_node(graph, node, [values[node.inputs[0]]], runs, call)
    weights = {name: getattr(module, role)[...] for role, name in step.weights.items()}
    results = run_node(graph, node, [weights[name] if name in weights else values[name] for name in node.inputs], runs)
    return [Stack(stacked(each, runs)) if isinstance(each, jax.Array) else each for each in results]
