"""One small YOLOv8, written once over a vocabulary of layers: jdl's, Flax's two, and plain channels-first JAX."""

import equinox
import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx
from jax import lax

from jdl import ops
from tests import oracles

EPSILON = 1e-3


def yolov8(words, x):
    """Runs the network. Each `block` or `conv` draws the next weights, so every vocabulary gets the same ones."""

    def c2f(x, width, shortcut=True):
        parts = list(words.halves(words.block(x, width, 1)))
        inner = words.block(words.block(parts[1], width // 2, 3), width // 2, 3)
        return words.block(words.concat(*parts, parts[1] + inner if shortcut else inner), width, 1)

    fine = c2f(words.block(words.block(x, 4, 3, 2), 8, 3, 2), 8)
    pyramid = [words.block(c2f(words.block(fine, 16, 3, 2), 16), 8, 1)]
    for _ in range(3):
        pyramid.append(words.pool(pyramid[-1]))
    coarse = words.block(words.concat(*pyramid), 16, 1)
    fine = c2f(words.concat(words.upsample(coarse), fine), 8, shortcut=False)
    coarse = words.block(words.concat(words.block(fine, 8, 3, 2), coarse), 16, 1)
    return [words.concat(words.conv(words.block(y, 8, 3), 4, 1), words.conv(y, 3, 1)) for y in (fine, coarse)]


class Words:
    axis = 3

    def __init__(self):
        self.random = np.random.default_rng(0)

    def vector(self, size, low=-0.5):
        return self.random.uniform(low, low + 1, size).astype(np.float32)

    def conv(self, x, filters, size, stride=1):
        shape = (size, size, x.shape[self.axis], filters)
        kernel = self.random.normal(0, 1.5 / np.sqrt(np.prod(shape[:3])), shape).astype(np.float32)
        return self.convolve(x, kernel, self.vector(filters), stride, size // 2)

    def block(self, x, filters, size, stride=1):
        y = self.conv(x, filters, size, stride)
        return self.silu(self.norm(y, *(self.vector(filters, low) for low in (-0.5, 0.5, 0.5, -0.5))))

    def silu(self, x):
        return jax.nn.silu(x)

    def halves(self, x):
        return jnp.split(x, 2, self.axis)

    def concat(self, *maps):
        return jnp.concatenate(maps, self.axis)


class NumPy(Words):
    """The oracle, in float64."""

    def convolve(self, x, kernel, bias, stride, pad):
        return oracles.conv(x.astype(float), kernel, bias, (stride, stride), [(pad, pad)] * 2, (1, 1), 1, "linear")

    def norm(self, x, mean, var, scale, bias):
        return (x - mean) / np.sqrt(var.astype(float) + EPSILON) * scale + bias

    def silu(self, x):
        return oracles.ACTIVATIONS["swish"](x)

    def halves(self, x):
        return np.split(x, 2, 3)

    def concat(self, *maps):
        return np.concatenate(maps, 3)

    def pool(self, x):
        return oracles.pool(x, np.max, (5, 5), (1, 1), [(2, 2)] * 2)

    def upsample(self, x):
        return x.repeat(2, 1).repeat(2, 2)


class Jdl(Words):
    def convolve(self, x, kernel, bias, stride, pad):
        return ops.conv2d(x, kernel, bias, strides=stride, padding=pad)

    def norm(self, x, mean, var, scale, bias):
        return ops.batch_norm(x, mean, var, scale, bias, epsilon=EPSILON)

    def silu(self, x):
        return ops.activate(x, "swish")

    def halves(self, x):
        return x[..., : x.shape[3] // 2], x[..., x.shape[3] // 2 :]

    def concat(self, *maps):
        return ops.concat(*maps)

    def pool(self, x):
        return ops.max_pool(x, 5, strides=1, padding=2)

    def upsample(self, x):
        return ops.upsample(x, 2)


def _given(array):
    return lambda *_: jnp.asarray(array)


class Nnx(Words):
    def convolve(self, x, kernel, bias, stride, pad):
        weights = {"kernel_init": _given(kernel), "bias_init": _given(bias)}
        return nnx.Conv(*kernel.shape[2:], kernel.shape[:2], stride, padding=pad, **weights, rngs=nnx.Rngs(0))(x)

    def norm(self, x, mean, var, scale, bias):
        weights = {"scale_init": _given(scale), "bias_init": _given(bias)}
        norm = nnx.BatchNorm(len(mean), use_running_average=True, epsilon=EPSILON, **weights, rngs=nnx.Rngs(0))
        norm.mean[...] = mean
        norm.var[...] = var
        return norm(x)

    def pool(self, x):
        return nnx.max_pool(x, (5, 5), (1, 1), "SAME")

    def upsample(self, x):
        return jax.image.resize(x, np.multiply(x.shape, (1, 2, 2, 1)), "nearest")


class Linen(Words):
    def convolve(self, x, kernel, bias, stride, pad):
        padded = jnp.pad(x, [(0, 0), (pad, pad), (pad, pad), (0, 0)])
        conv = linen.Conv(kernel.shape[3], kernel.shape[:2], stride, "VALID")
        return conv.apply({"params": {"kernel": kernel, "bias": bias}}, padded)

    def norm(self, x, mean, var, scale, bias):
        variables = {"params": {"scale": scale, "bias": bias}, "batch_stats": {"mean": mean, "var": var}}
        return linen.BatchNorm(use_running_average=True, epsilon=EPSILON).apply(variables, x)

    def silu(self, x):
        return x * linen.sigmoid(x)

    def pool(self, x):
        return linen.max_pool(x, (5, 5), (1, 1), "SAME")

    def upsample(self, x):
        return jnp.repeat(jnp.repeat(x, 2, 1), 2, 2)


class ChannelsFirst(Words):
    axis = 1

    def per_channel(self, vector, x):
        return vector.reshape((1, -1, 1, 1)[-x.ndim :])

    def convolve(self, x, kernel, bias, stride, pad):
        y = lax.conv_general_dilated(x, kernel.transpose(3, 2, 0, 1), (stride, stride), [(pad, pad)] * 2)
        return y + self.per_channel(bias, y)

    def norm(self, x, *vectors):
        mean, var, scale, bias = (self.per_channel(each, x) for each in vectors)
        return (x - mean) / jnp.sqrt(var + EPSILON) * scale + bias

    def pool(self, x):
        return lax.reduce_window(x, -np.inf, lax.max, (1, 1, 5, 5), (1, 1, 1, 1), "SAME")

    def upsample(self, x):
        return jax.image.resize(x, np.multiply(x.shape, (1, 1, 2, 2)), "nearest")


class OneImage(ChannelsFirst):
    """Layers take one CHW image, as in Equinox, and the model runs under vmap."""

    axis = 0

    def convolve(self, x, *options):
        return super().convolve(x[None], *options)[0]

    def pool(self, x):
        return equinox.nn.MaxPool2d(5, 1, 2)(x)

    def upsample(self, x):
        return jax.image.resize(x, np.multiply(x.shape, (1, 2, 2)), "nearest")


def from_nhwc(model):
    return lambda x: [y.transpose(0, 2, 3, 1) for y in model(x.transpose(0, 3, 1, 2))]


MODELS = {
    "jdl": lambda x: yolov8(Jdl(), x),
    "nnx": lambda x: yolov8(Nnx(), x),
    "linen": lambda x: yolov8(Linen(), x),
    "channels first": from_nhwc(lambda x: yolov8(ChannelsFirst(), x)),
    "one image under vmap": from_nhwc(jax.vmap(lambda x: yolov8(OneImage(), x))),
}
