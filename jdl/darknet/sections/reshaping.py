"""[reorg], [reorg3d], [upsample] and [crop]."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jdl import ops
from jdl._base.errors import CfgError, ShapeError
from jdl.darknet._section import Section, Site, key, keys
from jdl.darknet.sections.stateless import Stateless


@dataclasses.dataclass(frozen=True)
class Reorg3d(Stateless):
    stride: int = key(1, minimum=1)
    reverse: bool = False

    def apply(self, inputs: tuple[jax.Array, ...], dialect: str) -> jax.Array:
        # Darknet's inverses are crossed: reverse=1 undoes the other section.
        return ops.reorg(inputs[0], self.stride, layout="reorg" if self.reverse else "reorg3d", inverse=self.reverse)


@dataclasses.dataclass(frozen=True)
class ReorgSection(Stateless):
    stride: int = key(1, minimum=1)
    reverse: bool = False
    flatten: bool = key(False, dialect="pjreddie")

    unsupported_keys = Section.unsupported_keys | keys("extra")

    def check(self, site: Site) -> None:
        if self.flatten and self.reverse:
            raise CfgError("jdl does not support flatten=1 together with reverse=1")

    def apply(self, inputs: tuple[jax.Array, ...], dialect: str) -> jax.Array:
        [x] = inputs
        s = self.stride
        n, h, w, c = x.shape
        if self.flatten:
            ops.space_to_depth(x, s)  # checks the sizes
            return x.reshape(n, c * s * s, h // s, w // s).transpose(0, 2, 3, 1)
        if self.reverse:
            return ops.reorg(x, s, layout="reorg3d", inverse=True)
        if c > s * s and c % (s * s) and not (h % s or w % s):
            return _reorg_of_indivisible_channels(x, s)
        return ops.reorg(x, s, layout="reorg")


def _reorg_of_indivisible_channels(x: jax.Array, s: int) -> jax.Array:
    """Darknet's index formula, which here repeats some values and drops others. Each image is kept to itself."""
    n, h, w, c = x.shape
    planes = c // (s * s)

    def source(k: Any, j: Any, i: Any) -> Any:
        return ((k % planes * h + j) * s + k // planes // s) * w * s + i * s + k // planes % s

    if source(c // planes * planes - 1, h - 1, w - 1) >= c * h * w:  # the farthest that it reaches
        raise ShapeError(f"Darknet reads beyond its input when stride {s} meets {c} channels at {h}x{w}")
    flat = jax.lax.collapse(x.transpose(0, 3, 1, 2), 1)
    taken = flat[:, source(*jnp.indices((c, h, w), sparse=True))]
    return taken.reshape(n, c * s * s, h // s, w // s).transpose(0, 2, 3, 1)


@dataclasses.dataclass(frozen=True)
class UpsampleSection(Stateless):
    stride: int = 2
    scale: float = 1.0

    def check(self, site: Site) -> None:
        if self.stride == 0:
            raise CfgError("stride must not be 0")

    def apply(self, inputs: tuple[jax.Array, ...], dialect: str) -> jax.Array:
        if self.stride > 0:
            y = ops.upsample(inputs[0], self.stride)
        else:
            blocks = ops.space_to_depth(inputs[0], -self.stride)
            y = blocks.reshape(*blocks.shape[:3], self.stride**2, inputs[0].shape[3]).sum(3)
        return y if self.scale == 1 else y * self.scale


@dataclasses.dataclass(frozen=True)
class CropSection(Stateless):
    crop_height: int = key(1, minimum=1)
    crop_width: int = key(1, minimum=1)
    noadjust: bool = False

    ignored_keys = Section.ignored_keys | keys("flip angle saturation exposure shift")

    def apply(self, inputs: tuple[jax.Array, ...], dialect: str) -> jax.Array:
        y = ops.crop(inputs[0], (self.crop_height, self.crop_width))
        return y if self.noadjust else 2 * y - 1
