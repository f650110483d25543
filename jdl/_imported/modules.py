"""The module that holds each step's weights."""

import operator
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx

from jdl import nn, ops
from jdl._graph.onnx_builder import OnnxNode
from jdl._imported.operators import conv_options
from jdl._imported.steps import NodeGroup, is_block


class Weights(nnx.Module):
    """The weights of a node for which jdl has no module, in the file's layout."""

    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        for role, array in arrays.items():
            setattr(self, role, nnx.Param(jax.device_put(array)))


class RoundedConvBlock(nn.ConvBlock):
    """Rounds its kernel to 8 bits, with one scale or with one for each filter."""

    kernel_scale: tuple[float, ...]

    def __call__(self, x: jax.Array) -> jax.Array:
        y = ops.conv2d(
            x,
            ops.fake_quantize(self.kernel[...], np.array(self.kernel_scale, np.float32)),
            None if self.bias is None else self.bias[...],
            strides=self.strides,
            padding=self.padding,
            kernel_dilation=self.kernel_dilation,
            feature_group_count=self.feature_group_count,
        )
        return ops.activate(y if self.norm is None else self.norm(y), self.activation)


def module_of(step: NodeGroup, constants: Mapping[str, np.ndarray], rngs: nnx.Rngs) -> nnx.Module:
    node = step.node
    arrays = {path: constants[name] for path, name in step.weights.items()}
    module: nnx.Module
    if is_block(node, step.weights):
        arrays["kernel"] = kernel = arrays["kernel"].transpose(2, 3, 1, 0)
        attributes = dict(node.attributes)
        scale = tuple(attributes.pop("kernel_scale", ()))
        options = conv_options(constants[step.weights["kernel"]].shape, **attributes)
        module = (RoundedConvBlock if scale else nn.ConvBlock)(
            kernel.shape[2] * options["feature_group_count"],
            kernel.shape[3],
            kernel.shape[:2],
            batch_norm=_batch_norm(step.norm, kernel.shape[3]) if step.norm else False,
            use_bias="bias" in arrays,
            activation=step.activation or "linear",
            kernel_init=_unset,
            bias_init=_unset,
            rngs=rngs,
            **options,
        )
        if isinstance(module, RoundedConvBlock):
            module.kernel_scale = scale
    elif node.op == "BatchNormalization" and len(arrays) == 4:
        module = _batch_norm(node, len(arrays["scale"]))
    elif node.op == "Normalize":
        across_spatial = bool(node.attributes["across_spatial"])
        module = nn.L2Normalize(arrays["scale"].size, across_spatial=across_spatial, epsilon=node.attributes["epsilon"])
    else:
        return Weights(arrays)
    for path, array in arrays.items():
        _variable(module, path).set_value(jax.device_put(np.array(array, order="C")))
    return module


def _unset(*_: object) -> Any:
    return np.float32(0)


def _batch_norm(node: OnnxNode, channels: int) -> nn.BatchNorm:
    return nn.BatchNorm(channels, epsilon=node.attributes.get("epsilon", 1e-5))


def _variable(module: nnx.Module, path: str) -> nnx.Variable:
    return operator.attrgetter(path)(module)


def constants_of(step: NodeGroup, module: nnx.Module) -> dict[str, np.ndarray]:
    """The module's present weights, by their names and in their layout in the file."""
    arrays = {path: np.asarray(_variable(module, path)[...], np.float32) for path in step.weights}
    if isinstance(module, nn.ConvBlock):
        arrays["kernel"] = arrays["kernel"].transpose(3, 2, 0, 1)
    return {step.weights[path]: array for path, array in arrays.items()}
