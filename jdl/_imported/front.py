"""What a graph does to an image before its first convolution, and whether that convolution is rightly fed."""

from typing import Any

import numpy as np

from jdl._base.detector import InputSpec, normalized
from jdl._base.errors import JdlError
from jdl._imported.evidence import Evidence
from jdl._imported.family import BYTES, Fields
from jdl._imported.options import with_order
from jdl._imported.probing import evaluated

_SAMPLE = 48  # rows and columns that the first convolution is tried on


class Front:
    """`evidence` must be of a graph with its real weights."""

    def __init__(self, evidence: Evidence) -> None:
        self.graph, self.values = graph, values = evidence.graph, evidence.values
        self.conv = next((node for node in graph.nodes if node.op == "Conv"), None)
        before = graph.in_order(graph.behind(self.conv.inputs[:1] if self.conv else ()))
        self.nodes = [node for node in before if not isinstance(values[node.outputs[0]], np.ndarray)]
        if any(node.op in ("Gemm", "MatMul") for node in self.nodes):  # The network starts with other layers.
            self.conv, self.nodes = None, []

    def own_size(self) -> tuple[int, int] | None:
        """The (height, width) to which the graph resizes whatever it is given."""
        resize = next((node for node in self.nodes if node.op == "Resize" and len(node.inputs) == 4), None)
        return resize and self.values[resize.outputs[0]].shape[2:]

    def _seen(self, image: np.ndarray) -> np.ndarray | None:
        """What the first convolution gets for an image [H, W, C], as NCHW."""
        given = self.graph.input
        if self.conv is None:
            return None
        x = np.broadcast_to(image if given.channels_last else image.transpose(2, 0, 1), self.values[given.name].shape)
        try:
            return evaluated(self.graph, self.nodes, {**self.values, given.name: x})[self.conv.inputs[0]][:1]
        except JdlError:
            return None

    def pixels(self, usual: Fields) -> Fields:
        """The fields of a family's `usual` pixels that change, because the graph does that work itself."""
        fields: dict[str, Any] = {}
        if self.own_size():
            fields |= {"letterbox": False, "pad_to_multiple": None}
        channels = self.graph.input.shape[2]
        if not self.nodes or any(node.op == "BatchNormalization" for node in self.nodes):
            return fields
        # Black, and then each channel alone.
        seen = [self._seen(colour[None, None]) for colour in np.eye(channels + 1, dtype=np.float32)[:, 1:]]
        middles = [x[0, :channels, x.shape[2] // 2, x.shape[3] // 2] for x in seen if x is not None and x.ndim == 4]
        if not middles:
            return fields
        offset, gains = middles[0], np.array(middles[1:]) - middles[0]
        gain = np.abs(gains).sum(0).mean()
        if abs(gain - 1) > 0.01 or np.abs(offset).max() > 0.01:
            is_for_bytes = gain < 0.1 or np.abs(offset).max() > 2 * gain
            fields |= BYTES if is_for_bytes else {"mean": 0.0, "std": 1.0}
        if np.abs(gains).argmax(0).tolist() == [2, 1, 0]:
            fields = with_order({**usual, **fields}, not usual.get("bgr", False))
        return fields

    def deviation(self, spec: InputSpec) -> float | None:
        """That of the first convolution's outputs, after its batch norm, for an image with a photograph's contrast."""
        x = self._seen(normalized(_clouds(self.graph.input.shape), spec))
        if self.conv is None or x is None or x.ndim != 4 or self.conv.attributes.get("group", 1) != 1:
            return None
        nodes = [self.conv]
        if (reader := self.graph.only_reader(self.conv.outputs[0])) and reader.op == "BatchNormalization":
            nodes.append(reader)
        known = {**self.values, self.conv.inputs[0]: x[..., :_SAMPLE, :_SAMPLE]}
        if not all(isinstance(known[name], np.ndarray) for node in nodes for name in node.inputs[1:]):
            return None
        try:
            y = evaluated(self.graph, nodes, known)[nodes[-1].outputs[0]]
        except JdlError:  # The image is smaller than its kernel.
            return None
        return float(np.sqrt(y.var((0, 2, 3)).mean())) if self.values[self.conv.inputs[1]].any() else None


def _clouds(shape: tuple[int, int, int]) -> np.ndarray:
    """Patches of muted colours, from 0 to 1."""
    generator = np.random.default_rng(0)
    patches = 0.7 * generator.random((12, 12, 1)) + 0.3 * generator.random((12, 12, shape[2]))
    rows, columns = (np.arange(side) // 8 % 12 for side in shape[:2])
    return patches.astype(np.float32)[rows][:, columns]
