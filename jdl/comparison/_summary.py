"""`jdl.summarize`."""

from collections.abc import Callable, Sequence
from typing import Any

from jdl._base import checks
from jdl._base.detector import info_of
from jdl._base.errors import JdlError
from jdl._modules.submodules import layers_of
from jdl._modules.summary import Summary, summary_of


def summarize(model: Callable[..., Any], input_shape: Sequence[int] | None = None) -> Summary:
    """Lists a model's layers in the order in which they end, with their shapes, weights and FLOPs.

    A Darknet network's layers are its sections, and an ONNX or Caffe model's are its nodes. Any other
    module's are the calls of its submodules, named by their paths,
    and last its own result, "output". "#2" marks a submodule's second call, and "[1]" its second array.

    Args:
        model: what `jdl.load` returned, or any NNX module that takes one NHWC array.
        input_shape: (height, width, channels); by default the model's own.

    Returns:
        A named tuple of `input_shape`, `layers`, and the totals `weights_floats` and `flops`. Each layer has its
        `name`, its `type`, its `sources` as indices (-1 is the input), their shapes as `inputs`, and its own
        `shape`, `weights_floats` and `flops`. Shapes leave out the batch. FLOPs are for one image: two for each
        multiply-add of a convolution or a matrix product. Nothing is counted twice.

    Example:
        >>> summary = jdl.summarize(jdl.nn.Residual(8, rngs=nnx.Rngs(0)), (4, 6, 8))
        >>> [(layer.name, layer.sources, layer.flops) for layer in summary.layers]
        [('reduce', (-1,), 1536), ('expand', (0,), 13824), ('output', (-1, 1), 0)]
    """
    checks.model("summarize", model)
    if (given := info_of(model).input_shape if input_shape is None else input_shape) is None:
        raise JdlError("summarize: the model has no input shape of its own; give input_shape=(height, width, channels)")
    shape = checks.per_axis("summarize", "input_shape", given, 3)
    return summary_of(layers_of(model, (1, *shape)), shape)
