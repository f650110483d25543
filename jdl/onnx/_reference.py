"""Gets every layer's output from ONNX Runtime, so that a comparison needs no dump."""

import numpy as np

from jdl._base.errors import JdlError
from jdl._base.extras import require
from jdl._imported.layers import Nodes
from jdl.export.verification import random_images, run_in_onnx_runtime
from jdl.onnx._file import read_model
from jdl.onnx._reading import size_inputs


class OnnxNodes(Nodes):
    def reference(self) -> dict[str, np.ndarray]:
        onnx = require("onnx", "export")
        require("onnxruntime", "export")
        graph = self.graph
        x = random_images(graph.input.batch or 1, graph.input.shape, self.model.detector_spec)
        model = read_model(graph.path)
        made = {name for node in model.graph.node for name in node.output}
        layers = {
            tensor: str(layer.name) for tensor, layer in zip(self.tensors, self.layers, strict=True) if tensor in made
        }
        del model.graph.output[:]
        model.graph.output.extend(onnx.ValueInfoProto(name=tensor) for tensor in layers)
        try:
            image = next(each for each in model.graph.input if each.name == graph.input.name)
            x = x.astype(onnx.helper.tensor_dtype_to_np_dtype(image.type.tensor_type.elem_type))
            fed = {image.name: x if graph.input.channels_last else x.transpose(0, 3, 1, 2).copy()}
            constants = {each.name for each in model.graph.initializer}
            fed |= {name: each for name, each in size_inputs(model, graph.input).items() if name not in constants}
            results = run_in_onnx_runtime(model.SerializeToString(), list(layers), fed, optimised=False)
        except Exception as error:  # its errors have no other base in common
            raise JdlError(
                f"{graph.path}: ONNX Runtime cannot run it, so there is nothing to compare: {error}"
            ) from None
        arrays = {name: np.atleast_1d(np.float32(y)) for name, y in zip(layers.values(), results, strict=True)}
        return {name: y.transpose(0, 2, 3, 1) if y.ndim == 4 else y for name, y in arrays.items()} | {"input": x}
