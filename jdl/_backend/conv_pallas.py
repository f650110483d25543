"""A convolution that a Pallas kernel will run, and what that kernel leaves to XLA."""

import dataclasses
from typing import Self

import jax
import numpy as np

from jdl._backend import conv_primitive, dispatch, pallas
from jdl._backend.activations import Activation, apply_activation
from jdl_kernels import arithmetic, families
from jdl_kernels.geometry import Shape
from jdl_kernels.layers import Convolution


@dataclasses.dataclass(frozen=True)
class PallasConvolution:
    call: conv_primitive.Call
    layer: Convolution
    family: str
    afterwards: Activation  # "linear", unless the kernels lack the activation

    def __call__(self, kernel: jax.Array, bias: jax.Array, x: jax.Array, *residual: jax.Array) -> jax.Array:
        if self.layer.residual:
            return conv_primitive.convolve(self.call, x, kernel, bias, *residual)
        return sum(residual, apply_activation(conv_primitive.convolve(self.call, x, kernel, bias), self.afterwards))

    def pack(self, kernel: np.ndarray, bias: np.ndarray) -> tuple[jax.Array, jax.Array]:
        """Rearranges fixed weights into the layout that the kernel reads."""
        return jax.jit(families.load(self.family).pack, static_argnums=0)(self.layer, kernel, bias)

    @property
    def packing(self) -> families.Packing:
        """All that the result of `pack` depends on, besides the weights."""
        return families.Packing.of(self.family, self.layer)

    def with_packed_weights(self) -> Self:
        """The same convolution, for weights that `pack` has returned."""
        return dataclasses.replace(self, call=self.call._replace(packing=self.packing))


def choose(
    op: str,
    implementation: str | None,
    call: conv_primitive.Call,
    activation: Activation,
    x: jax.Array | jax.ShapeDtypeStruct,
    kernel: Shape,
    *,
    residual: bool,
    on_a_mesh: bool = False,
) -> PallasConvolution | None:
    """Returns None unless Pallas was named, or has won at this layer. A named kernel that cannot run raises."""
    afterwards = activation
    if isinstance(activation, str) and activation in arithmetic.ACTIVATIONS:
        call = call._replace(activation=activation)
        afterwards = "linear"
    call = call._replace(implementation="pallas", interpreted=pallas.interpreted.value)
    layer = call.layer(dispatch.default_platform(), x, kernel, residual and afterwards == "linear")
    choice = pallas.choose_while_tracing(op, implementation, layer, on_a_mesh)
    return None if choice is None else PallasConvolution(call, layer, choice.family, afterwards)
