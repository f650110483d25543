"""Gets every layer's output from ONNX Runtime, so that a comparison needs no dump."""

from typing import Any

import numpy as np

from jdl._base.detector import normalized
from jdl._base.errors import JdlError
from jdl._base.extras import require
from jdl._imported.layers import Nodes
from jdl.onnx._file import read_model
from jdl.onnx._reading import size_inputs


class OnnxNodes(Nodes):
    def reference(self) -> dict[str, np.ndarray]:
        onnx = require("onnx", "export")
        runtime = require("onnxruntime", "export")
        graph = self.graph
        spec = self.model.detector_spec
        x = np.random.default_rng(0).random((graph.input.batch or 1, *graph.input.shape), np.float32)
        x = x if spec is None else normalized(x, spec)
        model = read_model(graph.path)
        made = {name for node in model.graph.node for name in node.output}
        layers = {
            tensor: str(layer.name) for tensor, layer in zip(self.tensors, self.layers, strict=True) if tensor in made
        }
        del model.graph.output[:]
        model.graph.output.extend(onnx.ValueInfoProto(name=tensor) for tensor in layers)
        options = runtime.SessionOptions()
        options.log_severity_level = 4
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        try:
            image = next(each for each in model.graph.input if each.name == graph.input.name)
            x = x.astype(onnx.helper.tensor_dtype_to_np_dtype(image.type.tensor_type.elem_type))
            fed: dict[str, Any] = {image.name: x if graph.input.channels_last else x.transpose(0, 3, 1, 2).copy()}
            constants = {each.name for each in model.graph.initializer}
            fed |= {name: each for name, each in size_inputs(model, graph.input).items() if name not in constants}
            session = runtime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
            results = session.run(list(layers), fed)
        except Exception as error:  # its errors have no other base in common
            raise JdlError(
                f"{graph.path}: ONNX Runtime cannot run it, so there is nothing to compare: {error}"
            ) from None
        arrays = {name: np.atleast_1d(np.float32(y)) for name, y in zip(layers.values(), results, strict=True)}
        return {name: y.transpose(0, 2, 3, 1) if y.ndim == 4 else y for name, y in arrays.items()} | {"input": x}
