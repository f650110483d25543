"""A small Caffe SSD, whose caffemodel is encoded here byte by byte, and what it computes, in NumPy."""

import numpy as np

PROTOTXT = """name: "small"
input: "data"
input_shape { dim: 1 dim: 3 dim: 12 dim: 20 }
layer { name: "conv" type: "Convolution" bottom: "data" top: "conv" param { lr_mult: 1 }
  convolution_param { num_output: 4 kernel_size: 3 pad: 1 stride: 2 weight_filler { type: "xavier" } } }
layer { name: "bn" type: "BatchNorm" bottom: "conv" top: "conv" batch_norm_param { eps: 0.001 } }
layer { name: "scale" type: "Scale" bottom: "conv" top: "conv" scale_param { bias_term: true } }
layer { name: "relu" type: "ReLU" bottom: "conv" top: "conv" relu_param { negative_slope: 0.1 } }
layer { name: "noise" type: "DummyData" top: "conv" include { phase: TRAIN } }
layer { name: "average" type: "Pooling" bottom: "conv" top: "average"
  pooling_param { pool: AVE kernel_size: 3 stride: 2 pad: 1 } }
layer { name: "negated" type: "Power" bottom: "average" top: "negated" power_param { scale: -1 shift: 0.5 } }
layer { name: "sum" type: "Eltwise" bottom: "average" bottom: "negated" top: "sum" eltwise_param { coeff: 3 coeff: 1 } }
layer { name: "norm" type: "Normalize" bottom: "sum" top: "norm"
  norm_param { across_spatial: false channel_shared: false } }
layer { name: "loc" type: "Convolution" bottom: "norm" top: "loc" convolution_param { num_output: 8 kernel_size: 1 } }
layer { name: "loc_perm" type: "Permute" bottom: "loc" top: "loc_perm" permute_param { order: [0, 2, 3, 1] } }
layer { name: "loc_flat" type: "Flatten" bottom: "loc_perm" top: "mbox_loc" }
layer { name: "conf" type: "Convolution" bottom: "norm" top: "conf" convolution_param { num_output: 6 kernel_size: 1 } }
layer { name: "conf_perm" type: "Permute" bottom: "conf" top: "conf_perm" permute_param { order: [0, 2, 3, 1] } }
layer { name: "conf_flat" type: "Flatten" bottom: "conf_perm" top: "conf_flat" }
layer { name: "mbox_conf" type: "Concat" bottom: "conf_flat" top: "mbox_conf" }
layer { name: "priors" type: "PriorBox" bottom: "norm" bottom: "data" top: "priors"
  prior_box_param { min_size: 4 max_size: 9 variance: [0.1, 0.1, 0.3, 0.3] } }
layer { name: "rows" type: "Reshape" bottom: "mbox_conf" top: "rows" reshape_param { shape { dim: [0, -1, 3] } } }
layer { name: "softmax" type: "Softmax" bottom: "rows" top: "softmax" softmax_param { axis: 2 } }
layer { name: "scores" type: "Flatten" bottom: "softmax" top: "scores" }
layer { name: "out" type: "DetectionOutput" bottom: "mbox_loc" bottom: "scores" bottom: "priors" top: "out"
  detection_output_param { num_classes: 3 code_type: CENTER_SIZE nms_param { nms_threshold: 0.45 } } }
"""

_random = np.random.default_rng(0)
BLOBS = {
    "conv": [_random.normal(size=(4, 3, 3, 3)) / 5, _random.normal(size=4)],
    "bn": [_random.normal(size=4), _random.uniform(1, 4, 4), np.array([2.5])],
    "scale": [_random.normal(size=4), _random.normal(size=4)],
    "norm": [_random.uniform(1, 2, 4)],
    "loc": [_random.normal(size=(8, 4, 1, 1)), _random.normal(size=8)],
    "conf": [_random.normal(size=(6, 4, 1, 1)), _random.normal(size=6)],
}


def _varint(number):
    return bytes([number]) if number < 128 else bytes([number % 128 + 128]) + _varint(number // 128)


def _field(number, data):
    return _varint(8 * number + 2) + _varint(len(data)) + data


def caffemodel(blobs=BLOBS, links=None):
    """`links` has the bottom and the top of some layers."""

    def blob(array):
        return _field(5, array.astype("<f4").tobytes()) + _field(7, _field(1, b"".join(map(_varint, array.shape))))

    def header(name):
        texts = [name, *(links or {}).get(name, ())]
        return b"".join(_field(number, text.encode()) for number, text in zip((1, 3, 4), texts, strict=False))

    layers = [header(name) + b"".join(_field(7, blob(each)) for each in blobs[name]) for name in blobs]
    return b"".join(_field(100, layer) for layer in layers)


def write(folder, prototxt=PROTOTXT, weights=None):
    (folder / "net.prototxt").write_text(prototxt, "utf-8")
    (folder / "net.caffemodel").write_bytes(caffemodel() if weights is None else weights)
    return folder / "net.prototxt", folder / "net.caffemodel"


def forward(x):
    """The three inputs of DetectionOutput, for NHWC images."""
    padded = np.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))[:, ::2, ::2]
    y = np.einsum("nhwcij,fcij->nhwf", windows, BLOBS["conv"][0]) + BLOBS["conv"][1]
    mean, variance, count = BLOBS["bn"]
    y = (y - mean / count) / np.sqrt(variance / count + 0.001) * BLOBS["scale"][0] + BLOBS["scale"][1]
    padded = np.pad(np.maximum(y, 0.1 * y), ((0, 0), (1, 1), (1, 1), (0, 0)))
    # Caffe rounds 6x10 up to 4x6, and its average counts the padding but nothing beyond that.
    y = np.array([[padded[:, i : i + 3, j : j + 3].mean((1, 2)) for j in range(0, 11, 2)] for i in range(0, 7, 2)])
    y = 2 * y.transpose(2, 0, 1, 3) + 0.5
    y = y / np.sqrt((y * y).sum(-1, keepdims=True) + 1e-10) * BLOBS["norm"][0]
    codes, logits = (y @ BLOBS[name][0][:, :, 0, 0].T + BLOBS[name][1] for name in ("loc", "conf"))
    scores = np.exp(logits).reshape(len(x), -1, 3)
    priors = [
        [(j + 0.5) / 6 - side / 40, (i + 0.5) / 4 - side / 24, (j + 0.5) / 6 + side / 40, (i + 0.5) / 4 + side / 24]
        for i in range(4)
        for j in range(6)
        for side in (4, 6)
    ]
    table = np.reshape([priors, [[0.1, 0.1, 0.3, 0.3]] * 48], (1, 2, -1)).repeat(len(x), 0)
    return codes.reshape(len(x), -1), (scores / scores.sum(-1, keepdims=True)).reshape(len(x), -1), table
