"""A small file in each family's layouts, with NumPy that prepares its pixels and decodes its outputs.

Each case takes a Builder, and returns a `Case`. The decoders give boxes and keypoints in pixels.
"""

from collections.abc import Callable
from typing import NamedTuple

import cv2
import numpy as np

from tests.formats import onnx_files
from tests.formats.onnx_files import ANCHORS, SIZE, STRIDES, cells

PIXELS = np.random.default_rng(0).integers(0, 256, (32, 48, 3), np.uint8)  # A letterbox only pads it.
MEAN = np.array([123.675, 116.28, 103.53])
STD = np.array([58.395, 57.12, 57.375])
SIDES = np.array([64.0, 32, 64, 32])
GRID, STEP = cells()


def padded(left, value):
    return np.pad(PIXELS, ((0, 0), (left, 16 - left), (0, 0)), constant_values=value).astype(float)


def corners(centres, sizes):
    return np.concatenate([centres - sizes / 2, centres + sizes / 2], -1)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


class Case(NamedTuple):
    family: str
    outputs: list[str]
    fed: np.ndarray  # what PIXELS become
    decode: Callable
    task: str = "detect"
    options: tuple = ()  # further arguments of jdl.load
    rivals: tuple = ()  # other families that the graph cannot tell from this one


CENTRED = padded(8, 114) / 255
BYTES = padded(0, 114)[..., ::-1]


def _v8(y):
    return corners(y[:, :2], y[:, 2:4]), y[:, 4:6]


def cells_first(b):
    return Case("ultralytics", [b.Transpose(onnx_files.ultralytics(b), perm=[0, 2, 1])], CENTRED, _v8)


def corners_in_fractions(b):
    y = b.Div(onnx_files.ultralytics(b, corners=True), np.append(SIDES, [1, 1])[:, None])
    return Case("ultralytics", [y], CENTRED, lambda y: (y[:4].T * SIDES, y[4:].T))


def open_vocabulary(b):
    """As in YOLO-World, a class's logit is the product of a cell's embedding with the class's own."""
    maps = [b.Einsum(b.conv(x, 6, 5), b.normal(1, 2, 5), equation="bchw,bkc->bkhw") for x in b.pyramid()]
    logits = b.Concat(*(b.Reshape(b.Add(b.Mul(x, 0.4), -10.0), [1, 2, -1]) for x in maps), axis=2)
    y = b.Concat(b.Slice(onnx_files.ultralytics(b), [0], [4], [1]), b.Sigmoid(logits), axis=1)
    return Case("ultralytics", [y], CENTRED, lambda y: _v8(y.T))


def _branch(b, width):
    return b.Concat(*(b.Reshape(b.conv(x, 6, width), [1, width, -1]) for x in b.pyramid()), axis=2)


def _prototypes(b, count):
    return b.silu(b.conv("images", 3, count, 3, 4))


def segment(b):
    outputs = [b.Concat(onnx_files.ultralytics(b), _branch(b, 3), axis=1), _prototypes(b, 3)]
    return Case(
        "ultralytics", outputs, CENTRED, lambda y, maps: (*_v8(y.T), y[6:].T, maps.transpose(1, 2, 0)), "segment"
    )


def _pose(b, points, values):
    """Twelve columns are four points with a confidence, or six without, or twelve more classes."""
    logits = b.Reshape(_branch(b, 12), [1, points, values, -1])
    places = b.Mul(b.Add(b.Mul(b.Slice(logits, [0], [2], [2]), 2.0), GRID.T), STEP.T)
    marks = b.Concat(places, b.Sigmoid(b.Slice(logits, [2], [3], [2])), axis=2) if values == 3 else places
    y = b.Concat(onnx_files.ultralytics(b), b.Reshape(marks, [1, 12, -1]), axis=1)
    return Case("ultralytics", [y], CENTRED, lambda y: (*_v8(y.T), y[6:].T.reshape(-1, points, values)), "pose")


def pose_with_confidence(b):
    return _pose(b, 4, 3)


def pose_without_confidence(b):
    return _pose(b, 6, 2)


def rotated(b):
    angle = b.Mul(b.Sub(b.Sigmoid(_branch(b, 1)), 0.25), np.pi)
    before, after = b.Split(_branch(b, 4), [2, 2], axis=1, outputs=2)
    x, y = b.Split(b.Div(b.Sub(after, before), 2.0), [1, 1], axis=1, outputs=2)
    cos, sin = b.Cos(angle), b.Sin(angle)
    shift = b.Concat(b.Sub(b.Mul(x, cos), b.Mul(y, sin)), b.Add(b.Mul(x, sin), b.Mul(y, cos)), axis=1)
    boxes = b.Mul(b.Concat(b.Add(shift, GRID.T + 0.5), b.Add(b.Add(before, after), 9.0), axis=1), STEP.T)

    def decode(y):
        cos, sin = np.abs(np.cos(y[6])), np.abs(np.sin(y[6]))
        extents = np.column_stack([y[2] * cos + y[3] * sin, y[2] * sin + y[3] * cos])
        return corners(y[:2].T, extents), y[4:6].T, y[[0, 1, 2, 3, 6]].T

    return Case("ultralytics", [b.Concat(boxes, b.Sigmoid(_branch(b, 2)), angle, axis=1)], CENTRED, decode, "obb")


def _v5(y):
    return corners(y[:, :2], y[:, 2:4]), y[:, 4:5] * y[:, 5:7]


def yolov5_segment(b):
    outputs = [onnx_files.yolov5(b, coefficients=3), _prototypes(b, 3)]
    return Case("yolov5", outputs, CENTRED, lambda y, maps: (*_v5(y), y[:, 7:], maps.transpose(1, 2, 0)), "segment")


def yolov5_landmarks(b):
    def decode(y):
        return _v5(y)[0], y[:, 4:5] * y[:, 11:], y[:, 5:11].reshape(-1, 3, 2)

    return Case("yolov5", [onnx_files.yolov5(b, points=3)], CENTRED, decode, "pose")


def yolov6(b):
    boxes, scores = b.Split(onnx_files.ultralytics(b), [4, 2], axis=1, outputs=2)
    return Case(
        "yolov5", [b.Transpose(b.Concat(boxes, np.ones((1, 1, 42)), scores, axis=1), perm=[0, 2, 1])], CENTRED, _v5
    )


def yolov7_with_one_class(b):
    """The class's filters have decayed to nearly nothing."""
    y = onnx_files.yolov5(b, classes=1)
    for tensor in b.constants:
        if tensor.dims[:1] == [12]:
            array = np.frombuffer(tensor.raw_data, "f4").reshape(2, 6, -1)
            tensor.raw_data = (array * np.float32([1, 1, 1, 1, 1, 0.01])[:, None]).tobytes()
    return Case("yolov5", [y], CENTRED, lambda y: (_v5(y)[0], y[:, 4:5]))


def _raw(family, rivals, outputs, to_nhwc, growth, shift, fed):
    def decode(*maps):
        y = np.concatenate([to_nhwc(each).reshape(-1, 7) for each in maps[::-1]])
        anchors = np.concatenate(
            [np.tile(pair, (2048 // stride**2, 1)) for pair, stride in zip(ANCHORS, STRIDES, strict=True)]
        )
        centres = (GRID.repeat(2, 0) + shift(sigmoid(y[:, :2]))) * STEP.repeat(2, 0)
        return corners(centres, growth(y[:, 2:4]) * anchors), sigmoid(y[:, 4:5]) * sigmoid(y[:, 5:])

    return Case(family, outputs[::-1], fed, decode, options=(("anchors", ANCHORS.reshape(-1, 2)),), rivals=rivals)


def darknet(b):
    outputs = [b.conv(x, 6, 14) for x in b.pyramid()]
    return _raw("darknet", ("yolov5",), outputs, lambda y: y.transpose(1, 2, 0), np.exp, lambda x: x, stretched())


def yolov7_maps(b):
    shapes = [[1, 2, 7, SIZE[0] // stride, SIZE[1] // stride] for stride in STRIDES]
    maps = [b.Reshape(b.conv(x, 6, 14), shape) for x, shape in zip(b.pyramid(), shapes, strict=True)]
    outputs = [b.Transpose(x, perm=[0, 1, 3, 4, 2]) for x in maps]
    growth, shift = (lambda x: 4 * sigmoid(x) ** 2), (lambda x: 2 * x - 0.5)
    return _raw("yolov5", ("darknet",), outputs, lambda y: y.transpose(1, 2, 0, 3), growth, shift, CENTRED)


def yolox(b):
    def decode(y):
        return corners((y[:, :2] + GRID) * STEP, np.exp(y[:, 2:4]) * STEP), y[:, 4:5] * y[:, 5:]

    return Case("yolox", [onnx_files.yolox(b)], BYTES, decode)


def yolox_decoded(b):
    offsets, sizes, scores = b.Split(onnx_files.yolox(b), [2, 2, 3], axis=2, outputs=3)
    y = b.Concat(b.Mul(b.Add(offsets, GRID), STEP), b.Mul(b.Exp(sizes), STEP), scores, axis=2)
    return Case("yolox", [y], BYTES, _v5)


def _distributions(logits, points, steps):
    shares = np.exp(logits.reshape(-1, 4, 3))
    distances = shares @ np.arange(3) / shares.sum(-1)
    return ((np.tile(points, 2) + distances * [-1, -1, 1, 1]) * steps).clip(0, SIDES)


def _apart(b, family, rival, fed):
    """Scores and logits have the same shapes here."""
    heads = [b.rows(b.conv(x, 6, 12), 12) for x in b.pyramid() for _ in "ab"]
    outputs = [b.Sigmoid(y) if at % 2 else y for at, y in enumerate(heads)]

    def decode(*ys):
        return _distributions(np.concatenate(ys[::2]), GRID + 0.5, STEP), np.concatenate(ys[1::2])

    return Case(family, outputs, fed, decode, rivals=(rival,))


def nanodet(b):
    return _apart(b, "nanodet", "picodet", ((padded(8, 0) - MEAN) / STD)[..., ::-1])


def picodet(b):
    return _apart(b, "picodet", "nanodet", (stretched(cubic=True) * 255 - MEAN) / STD)


def stretched(cubic=False):
    return cv2.resize(
        np.float32(PIXELS / 255), SIZE[::-1], interpolation=cv2.INTER_CUBIC if cubic else cv2.INTER_LINEAR
    ).clip(0, 1)


def _nanodet_1(b, maps):
    scores, logits = b.Split(
        b.Concat(*(b.rows(b.conv(x, 6, 14), 14) for x in maps), axis=1), [2, 12], axis=2, outputs=2
    )
    return [b.Concat(b.Sigmoid(scores), logits, axis=2)]


def nanodet_1(b):
    fed = ((padded(8, 0) - MEAN) / STD)[..., ::-1]
    return Case(
        "nanodet", _nanodet_1(b, b.pyramid()), fed, lambda y: (_distributions(y[:, 2:], GRID + 0.5, STEP), y[:, :2])
    )


def _four_maps(b):
    maps = b.pyramid()
    return [*maps, b.conv(maps[-1], 6, 6, 3, 2)]


def nanodet_plus(b):
    def decode(y):
        return _distributions(y[:, 2:], np.vstack([GRID, [0, 0]]), np.vstack([STEP, 64])), y[:, :2]

    return Case("nanodet", _nanodet_1(b, _four_maps(b)), ((stretched() * 255 - MEAN) / STD)[..., ::-1], decode)


def _ssd_head(b, maps, anchors, width):
    return b.Concat(*(b.rows(b.conv(x, 6, n * width), width) for x, n in zip(maps, anchors, strict=True)), axis=1)


def _ultraface(b, is_decoded):
    sides = {8: (10, 16, 24), 16: (32, 48), 32: (64, 96), 64: (128, 192, 256)}
    priors = np.array(
        [
            [(x + 0.5) / columns, (y + 0.5) / rows, side / 64, side / 32]
            for stride in sides
            for rows, columns in [(-(-32 // stride), 64 // stride)]
            for y in range(rows)
            for x in range(columns)
            for side in sides[stride]
        ]
    ).clip(0, 1)
    maps = _four_maps(b)
    scores, codes = (_ssd_head(b, maps, (3, 2, 2, 3), width) for width in (2, 4))
    fed = (stretched() * 255 - 127) / 128
    if is_decoded:
        offsets, sizes = b.Split(codes, [2, 2], axis=2, outputs=2)
        centres = b.Add(b.Mul(offsets, 0.1 * priors[:, 2:]), priors[:, :2])
        halves = b.Mul(b.Exp(b.Mul(sizes, 0.2)), priors[:, 2:] / 2)
        boxes = b.Concat(b.Sub(centres, halves), b.Add(centres, halves), axis=2)
        return Case("ultraface", [b.Softmax(scores, axis=2), boxes], fed, lambda p, y: (y * SIDES, p * [0, 1]))

    def decode(p, y):
        boxes = corners(priors[:, :2] + 0.1 * y[:, :2] * priors[:, 2:], np.exp(0.2 * y[:, 2:]) * priors[:, 2:])
        return boxes * SIDES, p * [0, 1]

    return Case("ultraface", [b.Softmax(scores, axis=2), codes], fed, decode)


def ultraface(b):
    return _ultraface(b, is_decoded=True)


def ultraface_encoded(b):
    return _ultraface(b, is_decoded=False)


def retinaface(b):
    maps = b.pyramid(gain=1 / 128)
    codes, scores, points = (_ssd_head(b, maps, (2, 2, 2), width) for width in (4, 2, 10))
    centres = ((GRID + 0.5) * STEP).repeat(2, 0)
    sides = np.array([{8: (16, 32), 16: (64, 128), 32: (256, 512)}[step] for step in STEP.ravel()]).reshape(-1, 1)

    def decode(points, codes, scores):
        marks = centres[:, None] + 0.1 * (points * sides).reshape(-1, 5, 2)
        return corners(centres + 0.1 * codes[:, :2] * sides, np.exp(0.2 * codes[:, 2:]) * sides), scores[:, 1:], marks

    fed = padded(0, 0)[..., ::-1] - [104, 117, 123]
    return Case("retinaface", [points, codes, b.Softmax(scores, axis=2)], fed, decode, "pose")


def _scrfd(b, widths, shape):
    maps = b.pyramid()
    heads = [b.Reshape(b.rows(b.conv(x, 6, 2 * width), width), [*shape, width]) for width in widths for x in maps]
    origins, steps = (GRID * STEP).repeat(2, 0), STEP.repeat(2, 0)

    def decode(*ys):
        scores, distances, *points = (np.concatenate(ys[at : at + 3]) for at in range(0, len(ys), 3))
        marks = [origins[:, None] + (each * steps).reshape(-1, 5, 2) for each in points]
        return np.tile(origins, 2) + distances * steps * [-1, -1, 1, 1], scores, *marks

    outputs = [*map(b.Sigmoid, heads[:3]), *(b.Mul(y, 0.9) for y in heads[3:6]), *heads[6:]]
    return Case("scrfd", outputs, (padded(0, 0) - 127.5) / 128, decode, "pose" if 10 in widths else "detect")


def scrfd(b):
    return _scrfd(b, (1, 4, 10), (1, -1))


def scrfd_with_no_batch_or_landmarks(b):
    return _scrfd(b, (1, 4), (-1,))


def yunet(b):
    maps = b.pyramid(gain=1 / 255)
    heads = [b.rows(b.conv(x, 6, width), width) for width in (1, 1, 4, 10) for x in maps]

    def decode(*ys):
        scores, objectness, codes, points = (np.concatenate(ys[at : at + 3]) for at in (0, 3, 6, 9))
        marks = (GRID[:, None] + points.reshape(-1, 5, 2)) * STEP[:, None]
        return corners((GRID + codes[:, :2]) * STEP, np.exp(codes[:, 2:]) * STEP), scores * objectness, marks

    return Case("yunet", [*map(b.Sigmoid, heads[:6]), *heads[6:]], padded(0, 0)[..., ::-1], decode, "pose")


def blazeface(b):
    maps = b.pyramid()[:2]
    centres = ((GRID + 0.5) * STEP)[:40].repeat([2] * 32 + [6] * 8, 0)

    def decode(y, logits):
        return corners(centres + y[:, :2], y[:, 2:4]), sigmoid(logits), centres[:, None] + y[:, 4:].reshape(-1, 6, 2)

    outputs = [_ssd_head(b, maps, (2, 6), width) for width in (16, 1)]
    return Case("blazeface", outputs, padded(8, 0) / 127.5 - 1, decode, "pose")


def decoded_pair(b):
    """Returns corners [1, K, 4] and scores [1, K, 3]."""
    maps = b.pyramid()
    distances = b.Mul(b.Relu(_ssd_head(b, maps, (1, 1, 1), 4)), STEP * [-1, -1, 1, 1])
    return b.Add(distances, np.tile(GRID * STEP, 2)), b.Sigmoid(_ssd_head(b, maps, (1, 1, 1), 3))


def rtmdet(b):
    return Case("rtmdet", [*decoded_pair(b)], ((padded(0, 114) - MEAN) / STD)[..., ::-1], lambda *pair: pair)


def pair_with_y_first(b):
    boxes, scores = decoded_pair(b)
    outputs = [b.Transpose(scores, perm=[0, 2, 1]), b.Gather(boxes, [1, 0, 3, 2], axis=2)]
    return rtmdet(b)._replace(outputs=outputs, decode=lambda scores, boxes: (boxes[:, [1, 0, 3, 2]], scores.T))


def queries(b, samples=True):
    """Returns a DETR's logits [1, 32, 3], and its centres and sizes [1, 32, 4] in fractions."""
    x = b.pyramid()[0]
    places = (GRID[:32] + 0.5) / [8, 4]
    x = b.GridSample(x, b.Tanh(b.Transpose(b.conv(x, 6, 2), perm=[0, 2, 3, 1]))) if samples else x
    logits, codes = (b.Add(b.MatMul(b.rows(x, 6), b.normal(6, width)), b.normal(width) / 9) for width in (3, 4))
    return logits, b.Sigmoid(b.Add(codes, np.hstack([np.log(places / (1 - places)), np.full((32, 2), -2)])))


def detr_logits(b):
    b.opset = 16
    return Case(
        "detr", [*queries(b)], stretched(), lambda y, boxes: (corners(boxes[:, :2], boxes[:, 2:]) * SIDES, sigmoid(y))
    )


def detr_with_every_layers_head(b):
    """The head runs on the stacked results of the decoder's layers, and the graph takes the last."""
    case = detr_logits(b)
    layers = b.Unsqueeze(b.Concat(b.Tanh(case.outputs[0]), case.outputs[0], axis=0), [1])
    return case._replace(outputs=[b.Gather(b.MatMul(layers, b.normal(3, 3)), -1), case.outputs[1]])


def detr(b):
    """The graph scales its boxes by a second input, which holds the original's width and height."""
    b.opset = 16
    logits, boxes = queries(b)
    centres, sizes = b.Split(boxes, [2, 2], axis=2, outputs=2)
    boxes = b.Concat(b.Sub(centres, b.Mul(sizes, 0.5)), b.Add(centres, b.Mul(sizes, 0.5)), axis=2)
    b.inputs["orig_target_sizes"] = np.array([[64, 32]])
    boxes = b.Mul(boxes, b.Cast(b.Unsqueeze(b.Tile("orig_target_sizes", [1, 2]), [1]), to=1))
    scores, places = b.TopK(b.Flatten(b.Sigmoid(logits)), [20], outputs=2)
    boxes = b.GatherElements(boxes, b.Tile(b.Unsqueeze(b.Div(places, 3), [2]), [1, 1, 4]), axis=1)
    outputs = [b.Mod(places, 3), boxes, scores]
    return Case(
        "detr", outputs, stretched(), lambda labels, boxes, scores: (boxes, np.eye(3)[labels] * scores[:, None])
    )


CASES = [
    *(cells_first, corners_in_fractions, segment, pose_with_confidence, pose_without_confidence, rotated),
    *(yolov5_segment, yolov5_landmarks, yolov6, yolov7_with_one_class, yolov7_maps, darknet, yolox, yolox_decoded),
    *(nanodet, nanodet_1, nanodet_plus, picodet, ultraface, ultraface_encoded),
    *(retinaface, scrfd, scrfd_with_no_batch_or_landmarks, yunet, blazeface),
    *(rtmdet, pair_with_y_first, detr, detr_logits, detr_with_every_layers_head, open_vocabulary),
]
