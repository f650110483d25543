import functools

import numpy as np
from flax import nnx

import jdl

IMAGES = np.random.default_rng(0).random((6, 10, 14, 3), np.float32)


class Mine(nnx.Module):
    """Flax's convolution and jdl's, with one that is too thin for int8."""

    def __init__(self, seed=0):
        rngs = nnx.Rngs(seed)
        self.thin = nnx.Conv(3, 32, (1, 1), rngs=rngs)
        self.first = nnx.Conv(32, 48, (3, 3), rngs=rngs)
        self.norm = nnx.BatchNorm(48, momentum=0.5, rngs=rngs)
        self.second = jdl.nn.ConvBlock(48, 32, 3, strides=2, batch_norm=False, rngs=rngs)

    def __call__(self, x):
        return self.second(nnx.silu(self.norm(self.first(nnx.relu(self.thin(x))))))


def scenes(seeds):
    return [jdl.demo.scene(seed).image for seed in seeds]


@functools.cache
def small_mine():
    return jdl.quantize(Mine(), IMAGES, log=None)


@functools.cache
def small_demo():
    return jdl.quantize(jdl.load("demo"), scenes(range(8)), log=None)


def relative_error(got, want):
    return np.std(np.asarray(got) - want) / np.std(np.asarray(want))
