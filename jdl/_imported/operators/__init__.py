"""The operators that a graph can have, by their names in ONNX. Those that start with "jdl." are jdl's own."""

from jdl._imported.operators import _elementwise, _movement, _quantization, _reductions, _spatial
from jdl._imported.operators._movement import SWAP_LAST_AXES, reshaped
from jdl._imported.operators._operator import Layout, NeedsFileLayout, OnnxOperator, parameters_of, require
from jdl._imported.operators._quantization import DYNAMIC_FAKE_QUANTIZE, FAKE_QUANTIZE, ROUNDINGS, integer_type
from jdl._imported.operators._spatial import conv_options

_GROUPS = (
    (Layout.ELEMENTWISE, _elementwise.ELEMENTWISE | _quantization.ELEMENTWISE),
    (Layout.AXES, _movement.ALONG_AXES | _quantization.ALONG_AXES | _reductions.ALONG_AXES),
    (Layout.CHANNELS_LAST, _spatial.CHANNELS_LAST),
    (Layout.SHAPE, _movement.OF_SHAPES),
    (
        Layout.OTHER,
        _movement.IN_FILE_LAYOUT | _quantization.IN_FILE_LAYOUT | _reductions.IN_FILE_LAYOUT | _spatial.OF_CAFFE,
    ),
)
OPERATORS = {op: OnnxOperator(function, layout) for layout, functions in _GROUPS for op, function in functions.items()}
CAFFE_ONLY = ("Normalize", "PriorBox")
_CONTEXT = {"xp", "opset", "output_count", "axis_of", "runs", "window"}


def attributes_of(op: str) -> frozenset[str]:
    """The attributes that a file may give an operator."""
    names = parameters_of(OPERATORS[op].function)
    return (names | parameters_of(conv_options) if "window" in names else names) - _CONTEXT


__all__ = [
    "CAFFE_ONLY",
    "DYNAMIC_FAKE_QUANTIZE",
    "FAKE_QUANTIZE",
    "OPERATORS",
    "ROUNDINGS",
    "SWAP_LAST_AXES",
    "Layout",
    "NeedsFileLayout",
    "OnnxOperator",
    "attributes_of",
    "conv_options",
    "integer_type",
    "parameters_of",
    "require",
    "reshaped",
]
