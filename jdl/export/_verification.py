"""Runs the ONNX checker on an export, and compares its results with the model's."""

from collections.abc import Mapping

import jax
import numpy as np

from jdl._base.errors import JdlError
from jdl._base.extras import require
from jdl._graph.onnx_graph import INPUT
from jdl._graph.plan import NCHW
from jdl._graph.tracing import Snapshot
from jdl.export._choices import OPERATORS, run_with_choices

TOLERANCE = 1e-3
FLOAT16_TOLERANCE = 0.05


def verify(
    data: bytes, x: np.ndarray, wanted: Mapping[str, np.ndarray], model: Snapshot, tolerance: float = TOLERANCE
) -> float:
    """Returns the largest relative error in ONNX Runtime. Both x and the maps in `wanted` are NHWC."""
    results = run(data, x, list(wanted))
    try:
        return _compare(results, wanted, len(x), tolerance)
    except JdlError:
        if (tied := _with_ties_broken_alike(data, x, list(wanted), model, tolerance)) is None:
            raise
    return _compare(*tied, len(x), tolerance)


def run(data: bytes, x: np.ndarray, names: list[str], check: bool = True) -> list[np.ndarray]:
    onnx = require("onnx", "export")
    runtime = require("onnxruntime", "export")
    options = runtime.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    try:
        if check:
            onnx.checker.check_model(data, full_check=True)
        session = runtime.InferenceSession(data, options, providers=["CPUExecutionProvider"])
        return session.run(names, {INPUT: np.ascontiguousarray(x.transpose(NCHW))})
    except Exception as error:  # the two libraries' errors have no other base in common
        raise JdlError(f"export_onnx: nothing was written, as ONNX rejects the graph: {error}") from None


def _with_ties_broken_alike(
    data: bytes, x: np.ndarray, names: list[str], model: Snapshot, tolerance: float
) -> tuple[list[np.ndarray], dict[str, np.ndarray]] | None:
    """Returns both sides' outputs with ONNX Runtime's choices, if each is as good as the model's own."""
    onnx = require("onnx", "export")
    proto = onnx.load_from_string(data)
    indices = [node.output[-1] for node in proto.graph.node if node.op_type in OPERATORS]
    levels = [node.output[0] for node in proto.graph.node if node.op_type == "QuantizeLinear"]
    if not indices and not levels:
        return None
    proto.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, indices + levels))
    results = run(proto.SerializeToString(), x, names + indices + levels, check=False)
    given = results[len(names) :]
    with jax.default_matmul_precision("highest"):
        rerun = run_with_choices(model, x, given[: len(indices)], given[len(indices) :])
    if rerun is None:
        return None
    outputs, pairs, largest_miss = rerun
    if not largest_miss <= tolerance:
        return None
    for chosen, best in pairs:
        differ = chosen != best  # which leaves out padding of minus infinity
        if differ.any() and not _relative_error(chosen[differ], best[differ]) <= tolerance:
            return None
    return results[: len(names)], dict(zip(names, outputs, strict=True))


def _compare(results: list[np.ndarray], wanted: Mapping[str, np.ndarray], batch: int, tolerance: float) -> float:
    worst = 0.0
    for got, (name, want) in zip(results, wanted.items(), strict=True):
        if not np.isfinite(want).all():
            raise JdlError(f"export_onnx: nothing was written, as the model itself gives NaN or infinity in {name}")
        difference = _relative_error(got, want.transpose(NCHW) if want.ndim == 4 else want)
        if not difference <= tolerance:
            raise JdlError(
                f"export_onnx: nothing was written, as {name} in ONNX Runtime differs from jdl's by {difference:.2g} "
                f"at batch {batch}, and {tolerance:g} is allowed"
            )
        worst = max(worst, difference)
    return worst


def _relative_error(got: np.ndarray, want: np.ndarray) -> float:
    """Values near 0 are judged by the array's own scale, so that small outputs are checked as closely as any."""
    if got.shape != want.shape:
        return np.inf
    size = np.abs(want.astype(float))
    scale = max(np.clip(size.max(), 1e-3, 1), np.median(size))
    return float((np.abs(got.astype(float) - want) / (size + scale)).max())
