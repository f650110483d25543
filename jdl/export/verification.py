"""The one check of a file that jdl writes: ONNX's checker, and ONNX Runtime's results against the model's."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence

import jax
import numpy as np
from flax import nnx

from jdl._base.detector import InputSpec, normalized
from jdl._base.errors import JdlError
from jdl._base.extras import require
from jdl._graph.onnx_builder import OnnxGraph
from jdl._graph.plan import NCHW
from jdl._graph.tracing import Snapshot
from jdl.export._choices import CHOOSING_OPERATORS, run_with_choices
from jdl.export.file import serialize

TOLERANCE = 1e-3
FLOAT16_TOLERANCE = 0.05


def random_images(batch: int, shape: Sequence[int], spec: InputSpec | None) -> np.ndarray:
    pixels = np.random.default_rng(0).random((batch, *shape)).astype(np.float32)
    return pixels if spec is None else normalized(pixels, spec)


def run_in_onnx_runtime(
    file: bytes, outputs: Sequence[str], inputs: Mapping[str, np.ndarray], optimised: bool = True
) -> list[np.ndarray]:
    runtime = require("onnxruntime", "export")
    options = runtime.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if not optimised:
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return runtime.InferenceSession(file, options, providers=["CPUExecutionProvider"]).run(outputs, inputs)


def check_form(graph: OnnxGraph) -> None:
    onnx = require("onnx", "export")
    data = serialize(graph)
    with _rejections():
        onnx.checker.check_model(data, full_check=True)


@contextlib.contextmanager
def _rejections() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The errors of onnx and onnxruntime have no other base in common.
        raise JdlError(f"ONNX rejects the graph: {error}") from None


@dataclasses.dataclass(frozen=True)
class Verifier:
    """Compares graphs with a model in eval mode, on the NHWC images x."""

    model: nnx.Module
    x: np.ndarray
    keeps_layout: bool = False  # Otherwise the model's maps are NHWC, and the file's are NCHW.
    channels_last: bool = False  # of the file's input

    @functools.cached_property
    def wanted(self) -> list[np.ndarray]:
        run = nnx.jit(lambda model, x: jax.tree.leaves(model(x)))
        with jax.default_matmul_precision("highest"):
            return jax.device_get(run(self.model, jax.device_put(self.x)))

    def check(self, graph: OnnxGraph, tolerance: float = TOLERANCE) -> float:
        """Returns the largest relative error in ONNX Runtime, or raises if it is too large."""
        check_form(graph)
        results = self.run(graph)
        try:
            return self._compare(graph, results, self.wanted, tolerance)
        except JdlError:
            if (tied := self._with_ties_broken_alike(graph, tolerance)) is None:
                raise
        return self._compare(graph, *tied, tolerance)

    def run(self, graph: OnnxGraph) -> list[np.ndarray]:
        x = np.ascontiguousarray(self.x if self.channels_last else self.x.transpose(NCHW))
        with _rejections():
            return run_in_onnx_runtime(serialize(graph), graph.outputs, {graph.inputs[0]: x})

    def _with_ties_broken_alike(
        self, graph: OnnxGraph, tolerance: float
    ) -> tuple[list[np.ndarray], list[np.ndarray]] | None:
        """Returns both sides' outputs with ONNX Runtime's choices, if each is as good as the model's own."""
        indices = [node.outputs[-1] for node in graph.nodes if node.op in CHOOSING_OPERATORS]
        levels = [node.outputs[0] for node in graph.nodes if node.op == "QuantizeLinear"]
        if not indices and not levels:
            return None
        results = self.run(graph.replace(outputs=(*graph.outputs, *indices, *levels)))
        given = results[len(graph.outputs) :]
        with jax.default_matmul_precision("highest"):
            rerun = run_with_choices(Snapshot(self.model), self.x, given[: len(indices)], given[len(indices) :])
        if rerun is None:
            return None
        outputs, pairs, largest_miss = rerun
        if not largest_miss <= tolerance:
            return None
        for chosen, best in pairs:
            differ = chosen != best  # which leaves out padding of minus infinity
            if differ.any() and not _relative_error(chosen[differ], best[differ]) <= tolerance:
                return None
        return results[: len(graph.outputs)], outputs

    def _compare(
        self, graph: OnnxGraph, results: Sequence[np.ndarray], wanted: Sequence[np.ndarray], tolerance: float
    ) -> float:
        worst = 0.0
        for name, got, want in zip(graph.outputs, results, wanted, strict=True):
            if not np.isfinite(want).all():
                raise JdlError(f"the model itself gives NaN or infinity in {name}")
            is_nhwc = want.ndim == 4 and not self.keeps_layout
            difference = _relative_error(got, want.transpose(NCHW) if is_nhwc else want)
            if not difference <= tolerance:
                raise JdlError(
                    f"{name} in ONNX Runtime differs from jdl's by {difference:.2g} at batch {len(self.x)}, and "
                    f"{tolerance:g} is allowed"
                )
            worst = max(worst, difference)
        return worst


def _relative_error(got: np.ndarray, want: np.ndarray) -> float:
    """Values near 0 are judged by the array's own scale, so that small outputs are checked as closely as any."""
    if got.shape != want.shape:
        return np.inf
    size = np.abs(want.astype(float))
    scale = _scale(size)
    if want.ndim == 3:  # A table may have scores beside pixels, which would hide any error in them.
        is_small = np.broadcast_to(size.max((0, 1 + np.argmax(size.shape[1:])), keepdims=True) < 1, size.shape)
        scale = np.where(is_small, _scale(size[is_small]) if is_small.any() else scale, scale)
    return float((np.abs(got.astype(float) - want) / (size + scale)).max())


def _scale(size: np.ndarray) -> np.ndarray:
    return np.maximum(np.clip(size.max(), 1e-3, 1), np.median(size))
