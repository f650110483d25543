"""The same network in ONNX Runtime, OpenVINO and ncnn, in float32. Each takes and gives NCHW arrays."""

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from jdl._graph import nodes
from jdl._graph.plan import Plan, Value

Runner = Callable[[np.ndarray], list[np.ndarray]]

_NCNN_ACTIVATIONS = {"linear": "", "relu": "9=1", "leaky": "9=2 -23310=1,0.1", "logistic": "9=4", "mish": "9=5"}


def on_onnxruntime(path: Path, threads: int) -> Runner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3  # only errors
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    return lambda x: session.run(None, {name: x})


def on_openvino(model: Any, threads: int, floats: str = "f32") -> Runner:
    """Takes a path, or a model that OpenVINO has read."""
    import openvino

    settings = {"INFERENCE_PRECISION_HINT": floats, "PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
    request = openvino.Core().compile_model(model, "CPU", settings).create_infer_request()
    return lambda x: list(request.infer([x]).to_tuple())


# Each runtime's name, its module, and the function that starts it.
OF_ONNX: list[tuple[str, str, Callable[[Path, int], Runner]]] = [
    ("ONNX Runtime", "onnxruntime", on_onnxruntime),
    ("OpenVINO", "openvino", on_openvino),
]


def on_ncnn(path: Path, threads: int) -> Runner:
    """Loads a .param file from `write_ncnn`. ncnn has no batches, so it takes the images in turn."""
    import ncnn

    net = ncnn.Net()
    options = net.opt
    options.num_threads = threads
    options.use_vulkan_compute = False
    options.use_bf16_storage = False
    options.use_fp16_packed = False
    options.use_fp16_storage = False
    options.use_fp16_arithmetic = False
    if net.load_param(str(path)) or net.load_model(str(path.with_suffix(".bin"))):
        raise SystemExit(f"ncnn cannot load {path}")
    names = sorted(net.output_names(), key=lambda name: int(name.split("_")[0]))

    def run(x: np.ndarray) -> list[np.ndarray]:
        results = []
        for image in x:
            extractor = net.create_extractor()
            extractor.input("0", ncnn.Mat(image))
            results.append([np.array(extractor.extract(name)[1]) for name in names])
        return [np.stack(each) for each in zip(*results, strict=True)]

    return run


def write_ncnn(plan: Plan, path: Path) -> None:
    """Writes a .param file and the .bin beside it."""
    lines: list[str] = []
    numbers = itertools.count()
    uses = plan.uses()
    blobs = 0
    copies: dict[Value, list[str]] = {}  # ncnn wants a blob of its own for each reader

    def add(kind: str, inputs: list[str], settings: str = "", count: int = 1) -> list[str]:
        nonlocal blobs
        number = next(numbers)
        outputs = [str(number)] if count == 1 else [f"{number}_{index}" for index in range(count)]
        lines.append(" ".join([kind, f"layer{number}", str(len(inputs)), str(count), *inputs, *outputs, settings]))
        blobs += count
        return outputs

    def publish(value: Value, blob: list[str]) -> None:
        copies[value] = blob if uses[value] == 1 else add("Split", blob, count=uses[value])

    publish(plan.input, add("Input", []))
    with path.with_suffix(".bin").open("wb") as weights:
        for op, inputs, [output] in plan.nodes:
            blob = [copies[value].pop() for value in inputs]
            for kind, settings in _ncnn_layers(op, inputs[0].shape):
                blob = add(kind, blob, settings)
            publish(output, blob)
            if isinstance(op, nodes.Conv):
                kernel = op.folded_kernel().transpose(3, 2, 0, 1)
                weights.writelines([bytes(4), kernel.tobytes(), op.bias.astype(np.float32).tobytes()])
    path.write_text("\n".join(["7767517", f"{len(lines)} {blobs}", *lines, ""]))


def _ncnn_layers(op: object, x: tuple[int, ...]) -> list[tuple[str, str]]:
    match op:
        case nodes.Conv(pooled=False):
            (stride, _), ((padding, _), _), _, groups = op.geometry
            window = f"0={op.bias.size} 1={len(op.kernel)} 3={stride} 4={padding} 5=1 6={op.kernel.size}"
            kind, extra = ("Convolution", "") if groups == 1 else ("ConvolutionDepthWise", f" 7={groups}")
            return [(kind, f"{window}{extra} {_NCNN_ACTIVATIONS[op.activation]}")]
        case nodes.MaxPool():
            (top, bottom), (left, right) = op.geometry.padding
            return [
                ("Pooling", f"1={op.window[0]} 2={op.geometry.strides[0]} 3={left} 13={top} 14={right} 15={bottom} 5=1")
            ]
        case nodes.Add():
            return [("BinaryOp", "0=0")]
        case nodes.Concat():
            return [("Concat", "0=0")]
        case nodes.SliceChannels():
            return [("Crop", f"-23309=1,{op.first} -23310=1,{op.end} -23311=1,0")]
        case nodes.Upsample():
            return [("Interp", f"0=1 1={op.factors[0]:.1f} 2={op.factors[1]:.1f}")]
        case nodes.Reorg(layout="reorg", inverse=False):
            _, h, w, c = x
            s = op.stride
            before = f"0={w * s} 1={h * s} 2={c // s**2}"
            after = f"0={w // s} 1={h // s} 2={c * s**2}"
            return [("Reshape", before), ("Reorg", f"0={s} 1=1"), ("Reshape", after)]
    raise NotImplementedError(f"{op} has no ncnn form here")
