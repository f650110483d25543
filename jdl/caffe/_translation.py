"""The graph that a prototxt's layers are added to, with the shape of each blob."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jdl._base.errors import JdlError
from jdl._graph.onnx_builder import Editor
from jdl._imported.graph import Graph
from jdl._imported.running import input_value, run_node
from jdl._imported.values import Value
from jdl.caffe._blobs import Blobs


class CaffeTranslation:
    """It is used while JAX traces the image `x`, so each node is checked as it is added, and nothing is computed."""

    def __init__(self, graph: Graph, blobs: Blobs, x: jax.Array) -> None:
        self.editor = Editor(graph)
        self.blobs = blobs
        self.layer: Any = None  # the one that is being added
        self.misfit: str | None = None  # why the boxes cannot be decoded, though the network runs
        self.tops = {graph.input.name: graph.input.name}  # the value that each of Caffe's names stands for now
        self._values: dict[str, Value] = {"": None, graph.input.name: input_value(x, graph.input)[0]}

    def bottoms(self) -> list[str]:
        if lacking := [name for name in self.layer.bottom if name not in self.tops]:
            raise JdlError(f"its bottom {lacking[0]!r} is not the top of an earlier layer")
        return [self.tops[name] for name in self.layer.bottom]

    def shape(self, name: str) -> tuple[int, ...]:
        return self._values[name].shape

    def add(self, op: str, *inputs: Any, **attributes: Any) -> str:
        return self.add_several(op, 1, inputs, attributes)[0]

    def add_several(self, op: str, count: int, inputs: Sequence[Any], attributes: dict[str, Any]) -> list[str]:
        editor = self.editor
        outputs = [*editor.add_with_outputs(count, op, *inputs, name=self.layer.name or self.layer.type, **attributes)]
        node = editor.nodes[-1]
        values = [editor.constants[name] if name in editor.constants else self._values[name] for name in node.inputs]
        self._values |= zip(outputs, run_node(editor.graph, node, values, 1), strict=True)
        return outputs

    def along_channels(self, x: str, array: np.ndarray, axis: int = 1) -> np.ndarray:
        """Gives an array the axes with which it broadcasts against x from `axis` on."""
        rank = len(self.shape(x))
        return array.reshape(array.shape + (1,) * (rank - axis % rank - array.ndim)) if array.ndim else array
