"""An ONNX file in every precision of ONNX Runtime and OpenVINO, quantised by their own tools."""

import contextlib
import importlib.util
import sys
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx
from with_runtimes import Runner, on_onnxruntime, on_openvino


def modes(file: Path, calibration: Sequence[np.ndarray], threads: int, folder: Path) -> dict[str, Runner]:
    """Returns a runner for each mode of each runtime that is installed. They take NCHW arrays."""
    model = onnx.load(file)
    if model.opset_import[0].version < 13:  # An older one has no scale for each filter.
        model = onnx.version_converter.convert_version(model, 13)
    for index, node in enumerate(model.graph.node):
        node.name = f"node{index}"
    onnx.save(model, plain := folder / "plain.onnx")
    decoding = _after_last_convolutions(model.graph)
    with contextlib.redirect_stdout(sys.stderr):
        _quantize_for_onnxruntime(plain, folder / "int8.onnx", model.graph.input[0].name, calibration, decoding)
        found = {
            "ONNX Runtime float32": on_onnxruntime(plain, threads),
            "ONNX Runtime int8": on_onnxruntime(folder / "int8.onnx", threads),
        }
        return found | (_of_openvino(plain, calibration, decoding, threads) if _has("openvino") else {})


def _has(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def _after_last_convolutions(graph: onnx.GraphProto) -> list[str]:
    """Returns the nodes that decode, which users leave in floats. A convolution with one filter is such a node."""
    filters = {tensor.name: tensor.dims[0] for tensor in graph.initializer if tensor.dims}
    upstream: set[str] = set()
    for node in reversed(graph.node):
        if upstream.intersection(node.output) or (node.op_type == "Conv" and filters.get(node.input[1]) != 1):
            upstream.update(node.input, node.output)
    return [node.name for node in graph.node if upstream.isdisjoint(node.output)]


def _quantize_for_onnxruntime(
    source: Path, target: Path, name: str, calibration: Sequence[np.ndarray], decoding: list[str]
) -> None:
    from onnxruntime import quantization

    feeds = ({name: x} for x in calibration)
    reader = SimpleNamespace(get_next=lambda: next(feeds, None))
    unsigned = quantization.QuantType.QUInt8
    quantization.quantize_static(
        source, target, reader, per_channel=True, activation_type=unsigned, nodes_to_exclude=decoding
    )


def _of_openvino(file: Path, calibration: Sequence[np.ndarray], decoding: list[str], threads: int) -> dict[str, Runner]:
    import openvino

    core = openvino.Core()
    has_bfloat16 = "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    floats = {"float32": "f32"} | ({"bfloat16": "bf16"} if has_bfloat16 else {})
    models: dict[str, Any] = {"": core.read_model(file)}
    if _has("nncf"):
        import nncf

        scope = nncf.IgnoredScope(names=decoding, validate=False)
        models["int8 and "] = nncf.quantize(
            models[""], nncf.Dataset(calibration), preset=nncf.QuantizationPreset.MIXED, ignored_scope=scope
        )
    return {
        f"OpenVINO {prefix}{name}": on_openvino(model, threads, hint)
        for prefix, model in models.items()
        for name, hint in floats.items()
    }
