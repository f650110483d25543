"""A convolution that trains as several branches and runs as one."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jdl import ops
from jdl._backend.activations import Activation, resolve_activation
from jdl._backend.normalization import with_norm_folded
from jdl._backend.windows import Size
from jdl._base import checks
from jdl._base.errors import JdlError
from jdl._modules.building import Norm
from jdl.nn._convolution import ConvBlock
from jdl.nn._normalization import BatchNorm, folding, made_norm, normalized


class RepConv(nnx.Module):
    """The re-parameterisable convolution of RepVGG, YOLOv6 and YOLOv7 (Ding et al., 2021, arXiv:2101.03697).

    y = activation(dense(x) + pointwise(x) + identity(x)): a 3x3 convolution, a 1x1 convolution and the input, each
    with its batch norm. In eval mode the three are added into one 3x3 kernel, which `jdl.for_inference` and
    `jdl.export_onnx` compute once. The weights stay apart, so it can be trained further.

    Args:
        in_features: the input's channels.
        out_features: the output's channels.
        strides: the stride of both convolutions.
        feature_group_count: their number of groups.
        identity: include the input's branch. It exists only if the stride is 1 and the channels agree.
        activation: the activation after the sum.
        norm: makes each branch's norm, as in `ConvBlock`. Only jdl's batch norms let the branches be added.
        epsilon: is added to each batch norm's variance.
        momentum: the share of the running statistics that each update keeps.
        dtype: the dtype that it computes in and returns; by default the input's.
        rngs: the source of the initial weights.

    Example:
        >>> block = jdl.nn.RepConv(8, 8, rngs=nnx.Rngs(0))
        >>> print(jdl.for_inference(block).explain((1, 4, 6, 8)).count("conv"))
        1
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        strides: Size = 1,
        feature_group_count: int = 1,
        identity: bool = True,
        activation: Activation = "silu",
        norm: Norm = BatchNorm,
        epsilon: float = 1e-5,
        momentum: float = 0.9,
        dtype: jax.typing.DTypeLike | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        if norm is None:
            raise JdlError("RepConv: its branches need a norm; without one, it is a ConvBlock")
        conv = functools.partial(ConvBlock, in_features, out_features, activation="linear", rngs=rngs)
        conv = functools.partial(conv, strides=strides, feature_group_count=feature_group_count)
        self.dense, self.pointwise = (conv(size, norm=norm, epsilon=epsilon, momentum=momentum) for size in (3, 1))
        keeps_size = checks.per_axis("RepConv", "strides", strides, 2) == (1, 1)
        has_identity = identity and keeps_size and in_features == out_features
        self.identity = made_norm("RepConv", norm, out_features, epsilon, momentum, rngs) if has_identity else None
        self.activation = resolve_activation("RepConv", activation)
        self.dtype = None if dtype is None else jnp.dtype(dtype).name

    def __call__(self, x: jax.Array) -> jax.Array:
        x = checks.floats("RepConv", "x", x, "NHWC").astype(self.dtype or x.dtype)
        norms = [each for each in (self.dense.norm, self.pointwise.norm, self.identity) if each is not None]
        foldings = [each for each in map(folding, norms) if each is not None]
        if len(foldings) < len(norms):
            identity = [normalized(norm, x, "linear", fused=True) for norm in norms[2:]]
            return ops.activate(ops.merge_sum(self.dense(x), self.pointwise(x), *identity), self.activation)
        _, _, inputs, outputs = self.dense.kernel.shape
        unit = np.tile(np.eye(inputs, dtype=np.float32), (1, 1, 1, max(outputs // inputs, 1)))
        centred = (jnp.pad(each, [(1, 1), (1, 1), (0, 0), (0, 0)]) for each in (self.pointwise.kernel[...], unit))
        branches = zip([self.dense.kernel[...], *centred], foldings, strict=False)
        kernels, biases = zip(*(with_norm_folded(kernel, 0.0, *norm) for kernel, norm in branches), strict=True)
        geometry = {"strides": self.dense.strides, "feature_group_count": self.dense.feature_group_count}
        return ops.conv2d(x, ops.merge_sum(*kernels), ops.merge_sum(*biases), activation=self.activation, **geometry)
