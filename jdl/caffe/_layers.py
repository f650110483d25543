"""Each of Caffe's layers as ONNX's operators. A function takes the values of its bottoms, and returns its tops'."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jdl._base.errors import JdlError
from jdl._imported.operators import require
from jdl.caffe._blobs import Wanted, start_value
from jdl.caffe._schema import label_of
from jdl.caffe._translation import CaffeTranslation


def _pair(parameters: Any, field: str, stem: str, default: int) -> list[int]:
    """A field's (height, width), which a prototxt can write once, twice, or as `stem`_h and `stem`_w."""
    if any(parameters.HasField(f"{stem}_{axis}") for axis in "hw"):
        return [getattr(parameters, f"{stem}_{axis}") for axis in "hw"]
    return _twice(getattr(parameters, field), default)


def _twice(value: Any, default: int) -> list[int]:
    values = [value] if isinstance(value, int) else list(value) or [default]
    require(len(values) <= 2, "windows with more than two axes")
    return [values[0], values[-1]]


def _window(parameters: Any) -> dict[str, list[int]]:
    size = _pair(parameters, "kernel_size", "kernel", 0)
    if 0 in size:
        raise JdlError("it needs a kernel_size")
    strides = _pair(parameters, "stride", "stride", 1)
    return {"kernel_shape": size, "strides": strides, "pads": _pair(parameters, "pad", "pad", 0) * 2}


def _convolution(net: CaffeTranslation, x: str, op: str = "Conv") -> str:
    options = net.layer.convolution_param
    require(options.axis == 1, "an axis other than 1")
    window = _window(options)
    channels = net.shape(x)[1]
    filters = options.num_output
    if not filters or not options.group or channels % options.group or filters % options.group:
        raise JdlError(f"its group of {options.group} must divide its {channels} channels and num_output of {filters}")
    counts = (filters, channels // options.group) if op == "Conv" else (channels, filters // options.group)
    kernel = Wanted((*counts, *window["kernel_shape"]), None)
    bias = Wanted((filters,), start_value(options, "bias_filler", 0))
    weights = net.blobs.take(net.layer, kernel, *[bias] * options.bias_term)
    return net.add(op, x, *weights, group=options.group, dilations=_twice(options.dilation, 1), **window)


def _inner_product(net: CaffeTranslation, x: str) -> str:
    options = net.layer.inner_product_param
    require(options.axis == 1, "an axis other than 1")
    shape = (options.num_output, math.prod(net.shape(x)[1:]))
    kernel = Wanted(shape[::-1] if options.transpose else shape, None)
    weights = net.blobs.take(net.layer, kernel, *[Wanted(shape[:1], 0)] * options.bias_term)
    return net.add("Gemm", net.add("Flatten", x, axis=1), *weights, transB=int(not options.transpose))


def _pooling(net: CaffeTranslation, x: str) -> str:
    options = net.layer.pooling_param
    method = label_of(options, "pool")
    require(method != "STOCHASTIC", "stochastic pooling")
    op = "MaxPool" if method == "MAX" else "AveragePool"
    if options.global_pooling:
        return net.add(f"Global{op}", x)
    rounds_up = options.ceil_mode and label_of(options, "round_mode") == "CEIL"
    window = _window(options)
    # Without padding, Caffe keeps a last window even if it starts past the map, where ONNX drops it.
    if rounds_up and not any(window["pads"]) and np.greater(window["strides"], window["kernel_shape"]).any():
        require(method == "MAX", "an average with a stride longer than its window, whose last value may be 0 / 0")
        ends = [stride - 1 for stride in window["strides"]]
        x = net.add("Pad", x, [0, 0, 0, 0, 0, 0, *ends], np.finfo(np.float32).min)
        rounds_up = False
    counting = {"count_include_pad": 1} if method == "AVE" else {}
    return net.add(op, x, ceil_mode=int(rounds_up), **window, **counting)


def _is_training(layer: Any) -> bool:
    """A layer's own `phase` overrides the net's."""
    return layer.HasField("phase") and label_of(layer, "phase") == "TRAIN"


def _dropout(net: CaffeTranslation, x: str) -> str:
    require(not _is_training(net.layer), "dropout with phase: TRAIN")
    return x


def batch_norm(net: CaffeTranslation, x: str, scaling: Any = None) -> str:
    """`scaling` is the Scale layer that follows it, if the two are one batch norm."""
    options = net.layer.batch_norm_param
    require(options.use_global_stats, "use_global_stats: false, which normalises by each batch's own statistics")
    require(options.HasField("use_global_stats") or not _is_training(net.layer), "a batch norm with phase: TRAIN")
    shape = net.shape(x)[1:2]
    mean, variance, count = net.blobs.take(net.layer, Wanted(shape, 0), Wanted(shape, 1), Wanted((1,), 1))
    factor = 1 / count if count else np.float32(0)
    learned = _scale_weights(net, scaling, shape) if scaling else [np.ones(shape, np.float32)]
    scale = learned[0]
    bias = learned[1] if len(learned) > 1 else np.zeros(shape, np.float32)
    return net.add("BatchNormalization", x, scale, bias, mean * factor, variance * factor, epsilon=options.eps)


def _scale_weights(
    net: CaffeTranslation, layer: Any, shape: tuple[int, ...], has_scale: bool = True
) -> list[np.ndarray]:
    options = layer.scale_param
    scale = Wanted(shape, start_value(options, "filler", 1))
    bias = Wanted(shape, start_value(options, "bias_filler", 0))
    wanted = [scale] * has_scale + [bias] * options.bias_term
    return net.blobs.take(layer, *wanted) if wanted else []


def _scale(net: CaffeTranslation, x: str, factor: str | None = None) -> str:
    options = net.layer.scale_param
    rest = net.shape(x)[options.axis :]
    shape = net.shape(factor) if factor else rest if options.num_axes < 0 else rest[: options.num_axes]
    weights = [net.along_channels(x, each, options.axis) for each in _scale_weights(net, net.layer, shape, not factor)]
    scale = net.add("Reshape", factor, [0] * len(shape) + [1] * (len(rest) - len(shape))) if factor else weights.pop(0)
    y = net.add("Mul", x, scale)
    return net.add("Add", y, *weights) if weights else y


def _normalize(net: CaffeTranslation, x: str) -> str:
    options = net.layer.norm_param
    shape = () if options.channel_shared else net.shape(x)[1:2]
    [scale] = net.blobs.take(net.layer, Wanted(shape, start_value(options, "scale_filler", 1)))
    return net.add("Normalize", x, scale, across_spatial=int(options.across_spatial), epsilon=options.eps)


def _relu(net: CaffeTranslation, x: str) -> str:
    slope = net.layer.relu_param.negative_slope
    return net.add("LeakyRelu", x, alpha=slope) if slope else net.add("Relu", x)


def _relu6(net: CaffeTranslation, x: str) -> str:
    require(not net.layer.relu_param.negative_slope, "a negative_slope here")
    return net.add("Clip", x, np.float32(0), np.float32(6))


def _prelu(net: CaffeTranslation, x: str) -> str:
    options = net.layer.prelu_param
    shape = (1,) if options.channel_shared else net.shape(x)[1:2]
    [slope] = net.blobs.take(net.layer, Wanted(shape, start_value(options, "filler", 0.25)))
    return net.add("PRelu", x, net.along_channels(x, slope))


def _power(net: CaffeTranslation, x: str) -> str:
    options = net.layer.power_param
    for op, value, neutral in (("Mul", options.scale, 1), ("Add", options.shift, 0), ("Pow", options.power, 1)):
        x = x if value == neutral else net.add(op, x, np.float32(value))
    return x


def _eltwise(net: CaffeTranslation, *xs: str) -> str:
    options = net.layer.eltwise_param
    op = {"SUM": "Add", "PROD": "Mul", "MAX": "Max"}[label_of(options, "operation")]
    if len({net.shape(x) for x in xs}) != 1 or len(xs) < 2:
        raise JdlError(f"it needs two or more bottoms of one shape, not {[list(net.shape(x)) for x in xs]}")
    if options.coeff and (op != "Add" or len(options.coeff) != len(xs)):
        raise JdlError("only a sum takes coefficients, and it needs one for each bottom")
    factors = options.coeff or [1] * len(xs)
    terms = [x if each == 1 else net.add("Mul", x, np.float32(each)) for x, each in zip(xs, factors, strict=True)]
    return functools.reduce(lambda a, b: net.add(op, a, b), terms)


def _concat(net: CaffeTranslation, *xs: str) -> str:
    options = net.layer.concat_param
    return net.add("Concat", *xs, axis=options.concat_dim if options.HasField("concat_dim") else options.axis)


def _slice(net: CaffeTranslation, x: str) -> list[str]:
    options = net.layer.slice_param
    axis = options.slice_dim if options.HasField("slice_dim") else options.axis
    count = len(net.layer.top)
    if not options.slice_point:
        if net.shape(x)[axis] % count:
            raise JdlError(f"its {count} tops do not divide a length of {net.shape(x)[axis]}")
        return net.add_several("Split", count, [x], {"axis": axis})
    points = [0, *options.slice_point, np.iinfo(np.int64).max]
    if len(points) != count + 1 or (np.diff([*points[:-1], net.shape(x)[axis]]) <= 0).any():
        raise JdlError(f"it needs {count - 1} rising slice points inside a length of {net.shape(x)[axis]}")
    return [net.add("Slice", x, [points[at]], [points[at + 1]], [axis]) for at in range(count)]


def _flatten(net: CaffeTranslation, x: str) -> str:
    options = net.layer.flatten_param
    axes = range(len(net.shape(x)))
    return net.add("Reshape", x, [0] * axes[options.axis] + [-1, *net.shape(x)[axes[options.end_axis] + 1 :]])


def _reshape(net: CaffeTranslation, x: str) -> str:
    options = net.layer.reshape_param
    shape = net.shape(x)
    start = options.axis if options.axis >= 0 else len(shape) + options.axis + 1
    kept = () if options.num_axes < 0 else shape[start + options.num_axes :]
    return net.add("Reshape", x, np.array([*[0] * min(start, len(shape)), *options.shape.dim, *kept], np.int64))


def _permute(net: CaffeTranslation, x: str) -> str:
    order = list(net.layer.permute_param.order)
    return net.add("Transpose", x, perm=order + [axis for axis in range(len(net.shape(x))) if axis not in order])


def _upsample(net: CaffeTranslation, x: str) -> str:
    """The layer of the converters from Darknet, which repeats each value."""
    options = net.layer.upsample_param
    scale = options.stride or options.scale
    require(scale >= 1 and scale == int(scale), "a scale that is not a whole number")
    require(not options.stride or options.scale in (0, 1), "a stride together with a scale")
    rule = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return net.add("Resize", x, "", np.array([1, 1, scale, scale], np.float32), **rule)


def _prior_box(net: CaffeTranslation, x: str, image: str) -> str:
    options = net.layer.prior_box_param
    if len(options.variance) not in (0, 1, 4):
        raise JdlError(f"it needs 1 variance or 4, not {len(options.variance)}")
    size = [options.img_h or options.img_size, options.img_w or options.img_size]
    steps = [options.step_w or options.step, options.step_h or options.step]
    return net.add(
        "PriorBox",
        net.add("Shape", x),
        [0, 0, *size] if all(size) else net.add("Shape", image),
        min_sizes=[float(math.trunc(each)) for each in options.min_size],  # Caffe holds both in an int
        max_sizes=[float(math.trunc(each)) for each in options.max_size],
        aspect_ratios=list(options.aspect_ratio),
        step=steps if all(steps) else None,
        flip=options.flip,
        variances=list(options.variance) or [0.1],
        offset=options.offset,
        clip=options.clip,
    )


def _detection_output(net: CaffeTranslation, codes: str, scores: str, priors: str, image: str = "") -> list[str]:
    """Only checks the layer. Its bottoms become the model's outputs, and `jdl.detect` does its work."""
    options = net.layer.detection_output_param
    require(label_of(options, "code_type") == "CENTER_SIZE", "a code_type other than CENTER_SIZE")
    require(options.share_location and not options.background_label_id, "boxes by class, or a background other than 0")
    require(not options.variance_encoded_in_target, "variance_encoded_in_target")
    count = net.shape(priors)[2] // 4
    boxes, rest = divmod(math.prod(net.shape(codes)), 4)
    if rest or math.prod(net.shape(scores)) != options.num_classes * boxes:
        raise JdlError(
            f"{math.prod(net.shape(codes)):,} codes and {math.prod(net.shape(scores)):,} scores "
            f"are not those of {options.num_classes} classes"
        )
    if boxes != count:
        net.misfit = (
            f"its PriorBox layers make {count:,} priors, but its head predicts {boxes:,} boxes, so jdl cannot decode "
            "them. Some forks, such as FaceBoxes', add priors in their own code"
        )
    return []


LAYERS: dict[str, Callable[..., str | Sequence[str]]] = {
    "AbsVal": lambda net, x: net.add("Abs", x),
    "BatchNorm": lambda net, x: batch_norm(net, x),
    "Concat": _concat,
    "Convolution": lambda net, x: _convolution(net, x),
    "Deconvolution": lambda net, x: _convolution(net, x, "ConvTranspose"),
    "DepthwiseConvolution": lambda net, x: _convolution(net, x),
    "DetectionOutput": _detection_output,
    "Dropout": _dropout,
    "ELU": lambda net, x: net.add("Elu", x, alpha=net.layer.elu_param.alpha),
    "Eltwise": _eltwise,
    "Flatten": _flatten,
    "InnerProduct": _inner_product,
    "Input": lambda net: net.editor.graph.input.name,
    "Normalize": _normalize,
    "Permute": _permute,
    "Pooling": _pooling,
    "Power": _power,
    "PReLU": _prelu,
    "PriorBox": _prior_box,
    "ReLU": _relu,
    "ReLU6": _relu6,
    "Reshape": _reshape,
    "Scale": _scale,
    "Sigmoid": lambda net, x: net.add("Sigmoid", x),
    "Silence": lambda net, *xs: [],
    "Slice": _slice,
    "Softmax": lambda net, x: net.add("Softmax", x, axis=net.layer.softmax_param.axis),
    "Split": lambda net, x: [x] * len(net.layer.top),
    "TanH": lambda net, x: net.add("Tanh", x),
    "Upsample": _upsample,
}
