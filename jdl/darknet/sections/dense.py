"""[connected] and [local]: layers whose weights tie them to the cfg's input size."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from flax import nnx

from jdl import nn, ops
from jdl._backend.conv_xla import shifted_pixels
from jdl._backend.windows import resolve_geometry
from jdl._base.errors import CfgError, ShapeError
from jdl.darknet._section import LOGISTIC, ActivationName, Section, Site, Weight, key
from jdl.darknet.sections.convolutional import (
    batch_norm_for,
    bias_weight,
    check_kernel_size,
    fresh_kernel,
    norm_weights,
)


def _require_shape(x: jax.Array, shape: tuple[int, ...]) -> None:
    if x.shape[1:] != shape:
        raise ShapeError(f"its weights are made for an input of {shape}, not {x.shape[1:]}")


class FullyConnected(nnx.Module):
    def __init__(self, site: Site, features: int, norm: nn.BatchNorm | None, activation: str, rngs: nnx.Rngs) -> None:
        self.shape = site.shapes[0]
        self.norm = norm
        self.activation = activation
        self.kernel = nnx.Param(fresh_kernel(rngs.params(), (math.prod(self.shape), features)))
        self.bias = nnx.Param(jnp.zeros(features, jnp.float32)) if norm is None else None

    def __call__(self, x: jax.Array) -> jax.Array:
        _require_shape(x, self.shape)
        y = jax.lax.collapse(x.transpose(0, 3, 1, 2), 1) @ self.kernel[...].astype(x.dtype)
        if self.bias is not None:
            y += self.bias[...].astype(x.dtype)[None]
        return ops.activate(y if self.norm is None else self.norm(y), self.activation)[:, None, None]


@dataclasses.dataclass(frozen=True)
class Connected(Section):
    output: int = key(1, minimum=1)
    batch_normalize: bool = False
    activation: ActivationName = LOGISTIC

    def build(self, site: Site, rngs: nnx.Rngs) -> FullyConnected:
        check_kernel_size(*site.shapes[0], self.output)
        norm = batch_norm_for(site, self.output) if self.batch_normalize else None
        return FullyConnected(site, self.output, norm, self.activation, rngs)

    def weights(self, module: FullyConnected) -> list[Weight]:
        return [bias_weight(module), Weight("matrix", module.kernel, (1, 0)), *norm_weights(module.norm)]


class LocallyConnected(nnx.Module):
    """A convolution with its own kernel at each output pixel."""

    def __init__(self, site: Site, section: "Local", rngs: nnx.Rngs) -> None:
        self.shape = site.shapes[0]
        self.window = (section.size,) * 2
        self.activation = section.activation
        self.geometry = resolve_geometry("local", self.shape[:2], self.window, section.stride, int(section.pad))
        size = self.geometry.output_size(self.shape[:2], self.window)
        check_kernel_size(*self.window, site.channels, *size, section.filters)
        fan_in = (*self.window, site.channels)
        kernel = fresh_kernel(rngs.params(), (*fan_in, math.prod(size) * section.filters))
        self.kernel = nnx.Param(kernel.reshape(*fan_in, *size, section.filters))
        self.bias = nnx.Param(jnp.zeros((*size, section.filters), jnp.float32))

    def __call__(self, x: jax.Array) -> jax.Array:
        _require_shape(x, self.shape)
        patches = jnp.stack(shifted_pixels(x, self.window, self.geometry))
        y = jnp.einsum("tnyxc,tcyxf->nyxf", patches, jax.lax.collapse(self.kernel[...].astype(x.dtype), 0, 2))
        return ops.activate(y + self.bias[...].astype(x.dtype)[None], self.activation)


@dataclasses.dataclass(frozen=True)
class Local(Section):
    filters: int = key(1, minimum=1)
    size: int = key(1, minimum=1)
    stride: int = key(1, minimum=1)
    pad: bool = False
    activation: ActivationName = LOGISTIC

    def build(self, site: Site, rngs: nnx.Rngs) -> LocallyConnected:
        if self.pad and self.size != 3:
            raise CfgError("Darknet pads [local] by 1 whatever its size, so pad=1 needs size=3")
        if self.size > 15:
            raise CfgError(f"size={self.size} is over the limit of 15")
        return LocallyConnected(site, self, rngs)

    def weights(self, module: LocallyConnected) -> list[Weight]:
        return [Weight("bias", module.bias, (2, 0, 1)), Weight("kernel", module.kernel, (3, 4, 5, 2, 0, 1))]
