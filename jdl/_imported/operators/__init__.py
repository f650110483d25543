"""The operators that a graph can have, by their names in ONNX. Those that start with "jdl." are jdl's own."""

from jdl._imported.operators import _elementwise, _movement, _quantization, _reductions, _spatial
from jdl._imported.operators._movement import SWAP_LAST_AXES, reshaped
from jdl._imported.operators._operator import CONTEXT, Kind, NeedsFileLayout, Operator, parameters_of, require
from jdl._imported.operators._quantization import DYNAMIC_FAKE_QUANTIZE, FAKE_QUANTIZE, integer_type
from jdl._imported.operators._spatial import conv_options

_GROUPS = (
    (Kind.ELEMENTWISE, _elementwise.ELEMENTWISE | _quantization.ELEMENTWISE),
    (Kind.AXES, _movement.ALONG_AXES | _quantization.ALONG_AXES | _reductions.ALONG_AXES),
    (Kind.CHANNELS_LAST, _spatial.CHANNELS_LAST),
    (Kind.SHAPE, _movement.OF_SHAPES),
    (
        Kind.OTHER,
        _movement.IN_FILE_LAYOUT | _quantization.IN_FILE_LAYOUT | _reductions.IN_FILE_LAYOUT | _spatial.OF_CAFFE,
    ),
)
OPERATORS = {op: Operator(function, kind) for kind, functions in _GROUPS for op, function in functions.items()}
CAFFE_ONLY = ("Normalize", "PriorBox")

__all__ = [
    "CAFFE_ONLY",
    "CONTEXT",
    "DYNAMIC_FAKE_QUANTIZE",
    "FAKE_QUANTIZE",
    "OPERATORS",
    "SWAP_LAST_AXES",
    "Kind",
    "NeedsFileLayout",
    "Operator",
    "conv_options",
    "integer_type",
    "parameters_of",
    "require",
    "reshaped",
]
