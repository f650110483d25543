"""Other runtimes' model formats, which jdl neither reads nor writes."""

from pathlib import Path

from jdl._base.files import PathLike

_BY_SUFFIX = {
    ".dlc": "Qualcomm DLC",
    ".engine": "TensorRT",
    ".h5": "Keras",
    ".hef": "Hailo",
    ".keras": "Keras",
    ".mlmodel": "Core ML",
    ".mlpackage": "Core ML",
    ".mnn": "MNN",
    ".ort": "ONNX Runtime",
    ".param": "ncnn",
    ".pb": "TensorFlow",
    ".pdmodel": "PaddlePaddle",
    ".pte": "ExecuTorch",
    ".rknn": "RKNN",
    ".tflite": "TFLite",
    ".torchscript": "TorchScript",
    ".trt": "TensorRT",
    ".xml": "OpenVINO",
}


def foreign_format(path: PathLike) -> str | None:
    """The format that the path's suffix names, if it is one of these."""
    return _BY_SUFFIX.get(Path(path).suffix.lower())
