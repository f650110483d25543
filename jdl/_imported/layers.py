"""An imported model's steps as named layers, for summaries, dumps, comparisons and freezing."""

import functools

import jax
import numpy as np
from flax import nnx

from jdl._backend import dispatch
from jdl._backend.equations import flops
from jdl._base.errors import closest, warn
from jdl._imported.model import ImportedModel, key_of, run_step
from jdl._imported.running import input_value
from jdl._imported.steps import NodeGroup
from jdl._imported.values import Batched, Maps, Stack, Value, channels_last, joined
from jdl._modules.layers import INPUT, Cost, Layer, Layers, Shape

_PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


class Nodes(Layers):
    """A layer is an output of a step that depends on the image. One with four axes is shown as NHWC."""

    def __init__(self, model: ImportedModel, input_shape: Shape) -> None:
        self.model = nnx.clone(model)
        self.model.eval()
        self.graph = model.program.graph
        self._input = model.input_for(input_shape[0])
        self.tensors: list[str] = []  # the file's name for each layer's output
        self._steps: list[NodeGroup] = []
        self._fixed: dict[str, Value] = {}
        self._shapes: dict[str, Shape] = {}
        self._shown = jax.eval_shape(self._trace, jax.ShapeDtypeStruct(input_shape, np.float32))
        self._shown[self.graph.input.name] = jax.ShapeDtypeStruct(input_shape, np.float32)
        numbers = {self.graph.input.name: INPUT}
        layers: list[Layer] = []
        for step in model.program.steps:
            for index, tensor in enumerate(step.node.outputs):
                if tensor not in self._shapes:
                    continue
                numbers[tensor] = len(layers)
                layer = Layer(
                    number=len(layers),
                    name=f"{step.node.name}[{index}]" if len(step.node.outputs) > 1 else step.node.name,
                    kind="+".join(filter(None, [step.node.op, step.norm and "BatchNorm", step.activation])),
                    path=("layers", key_of(step)),
                    sources=tuple(numbers[name] for name in self._sources(step)),
                    module=self.model.module_of(step),
                    call=functools.partial(self._output, step, index),
                )
                layers.append(layer)
                self.tensors.append(tensor)
                self._steps.append(step)
        self.layers = layers
        self._numbers = numbers | {str(layer.name): layer.number for layer in layers}
        self._numbers.pop(self.graph.input.name)

    def _trace(self, x: jax.Array) -> dict[str, jax.Array]:
        values, self._runs = self.model.values(x)
        self._fixed = {name: value for name, value in values.items() if not isinstance(value, Batched)}
        self._shapes = {name: value.shape for name, value in values.items() if isinstance(value, Batched)}
        return {name: self._shown_as(values[name]) for name in self._shapes}

    def _sources(self, step: NodeGroup) -> list[str]:
        return [name for name in step.node.inputs if name in self._shapes]

    def _shown_as(self, value: Value) -> jax.Array:
        return channels_last(value, self._runs) if len(value.shape) == 4 else joined(value, self._runs)

    def _value(self, name: str, array: jax.Array) -> Batched:
        array = jax.device_put(array.astype(self._shown[name].dtype))
        shape = self._shapes[name]
        if name == self.graph.input.name:
            return input_value(array, self._input)[0]
        return Maps(array, shape[0]) if len(shape) == 4 else Stack(array.reshape(self._runs, *shape))

    def _output(self, step: NodeGroup, index: int, module: nnx.Module | None, *arrays: jax.Array) -> jax.Array:
        values = {name: self._value(name, array) for name, array in zip(self._sources(step), arrays, strict=True)}
        return self._shown_as(run_step(self.graph, step, module, self._fixed | values, self._runs)[index])

    def costs(self) -> list[Cost]:
        costs = []
        for layer, step, tensor in zip(self.layers, self._steps, self.tensors, strict=True):
            count = 0
            if step.node.op in _PRODUCTS:
                sources = [self._shown[name] for name in self._sources(step)]
                with dispatch.plain_convolutions(True):
                    count = flops(jax.make_jaxpr(functools.partial(layer.call, layer.module))(*sources).eqns)
            weights = sum(self.graph.constants[name].size for name in step.weights.values())
            costs.append(Cost(self._shown[tensor].shape[1:], weights, count // (self._input.batch or 1)))
        return costs

    def number_of(self, key: str, where: str) -> int | None:
        """A layer is also known by the file's name for its output."""
        if key not in self._numbers:
            near = closest(key, self._numbers)
            hint = f"did you mean {near!r}?" if near else "jdl.summarize lists them"
            warn(where, f"is no layer's name, and is not compared; {hint}")
        return self._numbers.get(key)
