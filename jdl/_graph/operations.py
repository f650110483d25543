"""The kinds of node in a plan. Each runs on XLA when called; most have kernels too."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from jdl import ops
from jdl._backend import equations, pooling
from jdl._backend.convolution import convolve
from jdl_kernels.geometry import Geometry, Shape


@dataclasses.dataclass(frozen=True, eq=False)
class Opaque:
    """An equation of the traced model that runs as it is: part of a custom layer, say."""

    equation: JaxprEqn

    @property
    def name(self) -> str:
        return self.equation.primitive.name

    def __call__(self, *arrays: Any) -> Any:
        return equations.evaluate(self.equation, arrays)


@dataclasses.dataclass(frozen=True, eq=False)
class Conv:
    """activation(pool(conv(x, kernel * scale)) + bias) + residual, where the pool is 2x2 at stride 2."""

    kernel: np.ndarray
    scale: np.ndarray  # kept apart until the end, so that each rewrite does not copy the kernel
    bias: np.ndarray
    geometry: Geometry
    precision: jax.lax.PrecisionLike = None
    activation: str = "linear"
    pooled: bool = False

    def folded_kernel(self) -> np.ndarray:
        dtype = np.promote_types(self.kernel.dtype, np.float32)
        return (self.kernel * self.scale.astype(dtype)).astype(self.kernel.dtype, copy=False)

    def __call__(self, x: jax.Array, *residual: jax.Array) -> jax.Array:
        return self.apply("xla", jnp.asarray(self.folded_kernel()), jnp.asarray(self.bias, x.dtype), x, *residual)

    def apply(
        self, implementation: str | None, kernel: jax.Array, bias: jax.Array, x: jax.Array, *residual: jax.Array
    ) -> jax.Array:
        options = (*self.geometry, self.activation, self.precision, implementation)
        if self.pooled:
            return ops.merge_sum(_HALVE(convolve("conv2d", "HW", x, kernel, bias, *options)), *residual)
        return convolve("conv2d", "HW", x, kernel, bias, *options, *residual)


@dataclasses.dataclass(frozen=True, eq=False)
class Activate:
    name: str

    def __call__(self, x: jax.Array) -> jax.Array:
        return ops.activate(x, self.name)


@dataclasses.dataclass(frozen=True, eq=False)
class Add:
    def __call__(self, x: jax.Array, y: jax.Array) -> jax.Array:
        return ops.merge_sum(x, y)


@dataclasses.dataclass(frozen=True, eq=False)
class MaxPool:
    window: Shape
    geometry: Geometry

    def __call__(self, x: jax.Array) -> jax.Array:
        return pooling.MaxPool(self.window, self.geometry).formula([x])[0]


_HALVE = MaxPool((2, 2), Geometry((2, 2), ((0, 0), (0, 0)), (1, 1)))


@dataclasses.dataclass(frozen=True, eq=False)
class Upsample:
    factors: Shape

    def __call__(self, x: jax.Array) -> jax.Array:
        return ops.upsample(x, self.factors)


@dataclasses.dataclass(frozen=True, eq=False)
class Reorg:
    stride: int
    layout: str
    inverse: bool

    def __call__(self, x: jax.Array, implementation: str | None = "xla") -> jax.Array:
        return ops.reorg(x, self.stride, layout=self.layout, inverse=self.inverse, implementation=implementation)


@dataclasses.dataclass(frozen=True, eq=False)
class Concat:
    def __call__(self, *xs: jax.Array) -> jax.Array:
        return ops.concat(*xs)


@dataclasses.dataclass(frozen=True, eq=False)
class SliceChannels:
    first: int
    end: int

    def __call__(self, x: jax.Array) -> jax.Array:
        return x[..., self.first : self.end]
