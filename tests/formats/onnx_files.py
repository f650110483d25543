"""Small ONNX files in the style of real exporters', and ONNX Runtime as their oracle."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

SIZE = (32, 64)
STRIDES = (8, 16, 32)


class Builder:
    """`b.Relu(x)` adds a node and returns its output. An input that is not a name becomes an initializer."""

    def __init__(self, shape=(1, 3, *SIZE), opset=13):
        self.shape = shape
        self.opset = opset
        self.inputs = {}  # beside the image, with the values that ONNX Runtime is to be fed
        self.image = "images"  # what the pyramid starts from
        self.dtype = onnx.TensorProto.FLOAT
        self.nodes = []
        self.constants = []
        self.random = np.random.default_rng(0)

    def __getattr__(self, op):
        def add(*inputs, outputs=1, **attributes):
            name = f"{op}_{len(self.nodes)}"
            results = [f"{name}_output_{index}" for index in range(outputs)]
            self.nodes.append(helper.make_node(op, [*map(self.name_of, inputs)], results, name, **attributes))
            return results[0] if outputs == 1 else results

        return add

    def name_of(self, value):
        if isinstance(value, str):
            return value
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == float else array
        self.constants.append(numpy_helper.from_array(array, f"constant_{len(self.constants)}"))
        return self.constants[-1].name

    def normal(self, *shape):
        return self.random.normal(size=shape)

    def conv(self, x, inputs, filters, size=1, stride=1, gain=1.0):
        kernel = self.normal(filters, inputs, size, size) * gain / np.sqrt(inputs) / size
        return self.Conv(x, kernel, self.normal(filters) / 2, strides=[stride] * 2, pads=[size // 2] * 4)

    def silu(self, x):
        return self.Mul(x, self.Sigmoid(x))

    def rows(self, x, width):
        """A map as [1, cells * anchors, width]."""
        return self.Reshape(self.Transpose(x, perm=[0, 2, 3, 1]), [1, -1, width])

    def pyramid(self, gain=1.0):
        """Maps of 6 channels at each stride. The last goes through attention, with its size baked in."""
        maps = [self.silu(self.conv(self.image, 3, 6, 3, 8, gain))]
        for _ in STRIDES[1:]:
            maps.append(self.silu(self.conv(maps[-1], 6, 6, 3, 2)))
        rows = self.Reshape(maps[0], [1, 2, 3, 32])
        attention = self.Softmax(self.MatMul(self.Transpose(rows, perm=[0, 1, 3, 2]), rows), axis=3)
        return [self.Add(maps[0], self.Reshape(self.MatMul(rows, attention), [1, 6, 4, 8])), *maps[1:]]

    def model(self, *outputs, **metadata):
        image = helper.make_tensor_value_info("images", self.dtype, self.shape)
        others = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in self.inputs.items()
        ]
        results = [onnx.ValueInfoProto(name=name) for name in outputs]
        graph = helper.make_graph(self.nodes, "test", [image, *others], results, self.constants)
        opsets = {"": self.opset} | {node.domain: 1 for node in self.nodes if node.domain}
        model = helper.make_model(
            graph, opset_imports=[helper.make_opsetid(*each) for each in opsets.items()], ir_version=10
        )
        helper.set_model_props(model, metadata)
        return model

    def save(self, path, *outputs, **metadata):
        onnx.save(onnx.shape_inference.infer_shapes(self.model(*outputs, **metadata)), path)
        return path


def runtime(path, x, batch=1, channels_last=False, optimised=True, others=None):
    """ONNX Runtime's outputs for NHWC images, which it gets `batch` at a time."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    if not optimised:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(str(path), options)
    x = np.asarray(x) if channels_last else np.asarray(x).transpose(0, 3, 1, 2)
    runs = [
        session.run(None, {session.get_inputs()[0].name: x[at : at + batch], **(others or {})})
        for at in range(0, len(x), batch)
    ]
    return [np.concatenate(outputs) for outputs in zip(*runs, strict=True)]


def cells(size=SIZE):
    """Each cell's column and row [K, 2], and its stride [K, 1]."""
    rows = [(x, y, s) for s in STRIDES for y in range(size[0] // s) for x in range(size[1] // s)]
    return np.split(np.array(rows, float), [2], 1)


def mixed(b):
    """Blocks of many detectors, for an input of [batch, 3, 12, 20]."""
    batch = b.shape[0]
    stored = b.random.integers(0, 255, (8, 3, 3, 3), np.uint8)
    kernel = b.DequantizeLinear(stored, b.random.uniform(0.001, 0.003, 8), np.full(8, 128, np.uint8), axis=0)
    x = b.Conv("images", kernel, pads=[1, 1, 1, 1], strides=[2, 2])
    x = b.BatchNormalization(x, *b.normal(3, 8), b.random.uniform(0.5, 2, 8), epsilon=1e-3)
    x = b.Div(b.Mul(x, b.Clip(b.Add(x, 3.0), 0.0, 6.0)), 6.0)
    x = b.Reshape(b.Transpose(b.Reshape(x, [batch, 2, 4, 6, 10]), perm=[0, 2, 1, 3, 4]), [batch, -1, 6, 10])
    left, right = b.Split(x, [3, 5], axis=1, outputs=2)
    right = b.Relu(
        b.Add(
            b.Conv(right, b.Cast(b.normal(5, 1, 1, 3).astype("f2"), to=1), group=5, pads=[0, 1, 0, 1]),
            b.normal(1, 5, 1, 1),
        )
    )
    x = b.Concat(b.PRelu(left, b.normal(3, 1, 1)), right, axis=1)
    pooled = b.Reshape(b.GlobalAveragePool(x), [batch, 1, 8])
    x = b.Mul(x, b.Sigmoid(b.Reshape(b.Conv(pooled, b.normal(1, 1, 3), pads=[1, 1]), [batch, 8, 1, 1])))
    small = b.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1)
    large = b.ConvTranspose(small, b.normal(8, 4, 2, 2) / 3, b.normal(8), strides=[2, 2], group=2)
    x = b.Add(
        large, b.Resize(small, "", [1.0, 1, 2, 2], mode="linear", coordinate_transformation_mode="pytorch_half_pixel")
    )
    return x, b.Gemm(b.Flatten(small), b.normal(4, 120) / 10, b.normal(4), transB=1)


METADATA = {"task": "detect", "stride": "32", "imgsz": "[32, 64]", "names": "{0: 'cat', 1: \"dog's\"}"}


def ultralytics(b, bins=4, corners=False, box_gain=1.0):
    """Returns [1, 6, K]."""
    maps = b.pyramid()
    boxes, classes = (
        b.Concat(*(b.Reshape(b.conv(x, 6, width), [1, width, -1]) for x in maps), axis=-1) for width in (4 * bins, 2)
    )
    if bins > 1:
        shares = b.Softmax(b.Transpose(b.Reshape(boxes, [1, 4, bins, -1]), perm=[0, 2, 1, 3]), axis=1)
        boxes = b.Reshape(b.Conv(shares, np.arange(bins, dtype=float).reshape(1, -1, 1, 1)), [1, 4, -1])
    grid, strides = cells()
    first = b.Sub(grid.T[None] + 0.5, b.Slice(boxes, [0], [2], [1]))
    second = b.Add(grid.T[None] + 0.5, b.Slice(boxes, [2], [4], [1]))
    parts = (first, second) if corners else (b.Div(b.Add(first, second), 2.0), b.Sub(second, first))
    return b.Concat(b.Mul(b.Concat(*parts, axis=1), strides.T * box_gain), b.Sigmoid(classes), axis=1)


def end_to_end(b):
    """Returns [1, 10, 6]."""
    boxes, scores = b.Split(b.Transpose(ultralytics(b, 1, corners=True), perm=[0, 2, 1]), [4, 2], axis=-1, outputs=2)
    best, places = b.TopK(b.Flatten(scores), [10], outputs=2)
    chosen = b.Gather(b.Squeeze(boxes, [0]), b.Div(places, 2), axis=0)
    return b.Concat(chosen, b.Unsqueeze(best, [2]), b.Cast(b.Unsqueeze(b.Mod(places, 2), [2]), to=1), axis=-1)


ANCHORS = np.array([[[4.0, 6], [9, 7]], [[12, 16], [20, 14]], [[24, 30], [40, 28]]])


def yolov5(b, classes=2, points=0, coefficients=0):
    """Returns [1, 2K, columns]. Landmarks come before the classes, and the coefficients of masks after them."""
    levels = []
    width = 5 + 2 * points + classes + coefficients
    for x, stride, anchors in zip(b.pyramid(), STRIDES, ANCHORS, strict=True):
        y = b.Transpose(b.Reshape(b.conv(x, 6, 2 * width), [1, 2, width, -1]), perm=[0, 1, 3, 2])
        xy, wh, objectness, marks, scores, rest = b.Split(
            y, [2, 2, 1, 2 * points, classes, coefficients], axis=3, outputs=6
        )
        grid = cells()[0][cells()[1].ravel() == stride]
        columns = [
            b.Mul(b.Add(b.Mul(b.Sigmoid(xy), 2.0), grid - 0.5), float(stride)),
            b.Mul(b.Pow(b.Mul(b.Sigmoid(wh), 2.0), 2.0), anchors[:, None]),
            b.Sigmoid(objectness),
            *[b.Add(b.Mul(marks, np.tile(anchors[:, None], points)), np.tile(grid * stride, points))] * bool(points),
            b.Sigmoid(scores),
            *[rest] * bool(coefficients),
        ]
        levels.append(b.Reshape(b.Concat(*columns, axis=3), [1, -1, width]))
    return b.Concat(*levels, axis=1)


def yolox(b):
    """Returns [1, K, 7]."""
    heads = [
        b.Concat(b.conv(x, 6, 4), b.Sigmoid(b.conv(x, 6, 1)), b.Sigmoid(b.conv(x, 6, 2)), axis=1)
        for x in b.pyramid(gain=1 / 255)
    ]
    return b.Transpose(b.Concat(*(b.Reshape(x, [1, 7, -1]) for x in heads), axis=2), perm=[0, 2, 1])


def write_stand_ins(folder):
    """Small files with the names and the conventions of those in the manual."""
    b = Builder()
    b.save(folder / "yolo11n.onnx", ultralytics(b), **METADATA)
    b = Builder()
    b.save(folder / "yolox_s.onnx", yolox(b))
    b = Builder()
    b.save(folder / "fastestdet.onnx", b.Sigmoid(b.conv(b.pyramid()[1], 6, 85)))
