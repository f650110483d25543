"""Runs the ONNX checker on an export, and compares its results with the model's."""

from collections.abc import Mapping

import numpy as np

from jdl._base.errors import JdlError
from jdl._base.extras import require
from jdl._graph.onnx_graph import INPUT
from jdl._graph.plan import NCHW

TOLERANCE = 1e-3


def verify(data: bytes, x: np.ndarray, wanted: Mapping[str, np.ndarray]) -> float:
    """Returns the largest relative error in ONNX Runtime. Both x and the maps in `wanted` are NHWC."""
    onnx = require("onnx", "export")
    runtime = require("onnxruntime", "export")
    options = runtime.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    try:
        onnx.checker.check_model(data, full_check=True)
        session = runtime.InferenceSession(data, options, providers=["CPUExecutionProvider"])
        results = session.run(list(wanted), {INPUT: np.ascontiguousarray(x.transpose(NCHW))})
    except Exception as error:  # the two libraries' errors have no other base in common
        raise JdlError(f"export_onnx: nothing was written, as ONNX rejects the graph: {error}") from None
    worst = 0.0
    for got, (name, want) in zip(results, wanted.items(), strict=True):
        if not np.isfinite(want).all():
            raise JdlError(f"export_onnx: nothing was written, as the model itself gives NaN or infinity in {name}")
        difference = _relative_error(got, want.transpose(NCHW) if want.ndim == 4 else want)
        if not difference <= TOLERANCE:
            raise JdlError(
                f"export_onnx: nothing was written, as {name} in ONNX Runtime differs from jdl's by {difference:.2g} "
                f"at batch {len(x)}, and {TOLERANCE:g} is allowed"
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
