"""The operators that a graph can have, by their names in ONNX."""

from jdl._imported.operators import _elementwise, _movement, _reductions, _spatial
from jdl._imported.operators._movement import reshaped
from jdl._imported.operators._operator import CONTEXT, Kind, NeedsFileLayout, Operator, parameters_of
from jdl._imported.operators._spatial import conv_options

_GROUPS = (
    (Kind.ELEMENTWISE, _elementwise.ELEMENTWISE),
    (Kind.AXES, _movement.ALONG_AXES | _reductions.ALONG_AXES),
    (Kind.CHANNELS_LAST, _spatial.CHANNELS_LAST),
    (Kind.SHAPE, _movement.OF_SHAPES),
    (Kind.OTHER, _movement.IN_FILE_LAYOUT | _reductions.IN_FILE_LAYOUT | _spatial.OF_CAFFE),
)
OPERATORS = {op: Operator(function, kind) for kind, functions in _GROUPS for op, function in functions.items()}
CAFFE_ONLY = ("Normalize", "PriorBox")

__all__ = [
    "CAFFE_ONLY",
    "CONTEXT",
    "OPERATORS",
    "Kind",
    "NeedsFileLayout",
    "Operator",
    "conv_options",
    "parameters_of",
    "reshaped",
]
