"""Adds fresh layers to a graph's head: a branch for each level's masks, keypoints or angles, and the prototypes.

They have the shapes of `jdl.nn`'s task heads. A translation of those would fix the size, and fold their batch norm.
"""

from typing import NamedTuple

import numpy as np

from jdl._graph.onnx_builder import Editor
from jdl._imported.evidence import Evidence
from jdl._imported.graph import Graph
from jdl._imported.heads import not_standard
from jdl._imported.tails import HeadLevel
from jdl._imported.unfolding import EPSILON, FILTER_NORM


class FeatureMap(NamedTuple):
    name: str
    channels: int


def shared_input(evidence: Evidence, level: HeadLevel) -> FeatureMap:
    """The last map from which both the level's boxes and its classes are computed."""
    graph, values = evidence.graph, evidence.values
    of_boxes = {node.name for node in graph.behind(level.maps[:1])}
    shared = [node.outputs[0] for node in graph.in_order(graph.behind(level.maps[1:2])) if node.name in of_boxes]
    if not (maps := [name for name in shared if values[name].shape[2:] == values[level.maps[0]].shape[2:]]):
        raise not_standard(graph)
    return FeatureMap(maps[-1], values[maps[-1]].shape[1])


class Branches:
    def __init__(self, editor: Editor[Graph], seed: int) -> None:
        self._editor = editor
        self._random = np.random.default_rng(seed)

    def branch(self, name: str, source: FeatureMap, hidden: int, bias: np.ndarray) -> str:
        """Its last kernel is blank, so every cell starts with `bias`."""
        x = self._block(f"{name}.1", self._block(f"{name}.0", *source, hidden, 3), hidden, hidden, 3)
        kernel = np.zeros((len(bias), hidden, 1, 1), np.float32)
        return self._editor.add("Conv", x, kernel, bias.astype(np.float32), name=f"{name}.2", kernel_shape=[1, 1])

    def prototypes(self, name: str, source: FeatureMap, count: int) -> str:
        """Returns `count` maps of twice the size. The upsampling starts as a repetition of each pixel."""
        hidden = max(source.channels, count)
        x = self._block(f"{name}.cv1", *source, hidden, 3)
        kernel = np.tile(np.eye(hidden, dtype=np.float32)[:, :, None, None], (2, 2))
        bias = np.zeros(hidden, np.float32)
        x = self._editor.add(
            "ConvTranspose", x, kernel, bias, name=f"{name}.upsample", kernel_shape=[2, 2], strides=[2, 2]
        )
        return self._block(f"{name}.cv3", self._block(f"{name}.cv2", x, hidden, hidden, 3), hidden, count, 1)

    def _block(self, name: str, x: str, channels: int, filters: int, size: int) -> str:
        """A convolution, batch norm and SiLU."""
        add = self._editor.add
        kernel = self._random.standard_normal((filters, channels, size, size), np.float32)
        kernel *= FILTER_NORM / np.sqrt(kernel[0].size)
        x = add("Conv", x, kernel, name=name, kernel_shape=[size, size], pads=[size // 2] * 4)
        vectors = (np.full(filters, value, np.float32) for value in (1, 0, 0, 1))
        x = add("BatchNormalization", x, *vectors, name=f"{name}/norm", epsilon=EPSILON)
        return add("Mul", x, add("Sigmoid", x))
