"""[maxpool], [local_avgpool] and [avgpool]."""

import dataclasses

import jax
import jax.numpy as jnp

from jdl import ops
from jdl._base.errors import CfgError
from jdl.darknet._section import Site, key
from jdl.darknet.sections.convolutional import blur
from jdl.darknet.sections.stateless import Stateless

_MAX_WINDOW = 1024


@dataclasses.dataclass(frozen=True)
class _PoolSection(Stateless):
    stride: int = key(1, minimum=1, maximum=_MAX_WINDOW)
    stride_x: int | None = key(None, minimum=1, dialect="alexeyab")
    stride_y: int | None = key(None, minimum=1, dialect="alexeyab")
    size: int | None = key(None, minimum=1, maximum=_MAX_WINDOW)
    padding: int | None = key(None, minimum=0, maximum=_MAX_WINDOW)

    @property
    def window(self) -> int:
        return self.size or self.stride

    @property
    def strides(self) -> tuple[int, int]:
        return self.stride_y or self.stride, self.stride_x or self.stride

    @property
    def pairs(self) -> list[tuple[int, int]]:
        """Darknet's `padding` is the total over both sides."""
        total = self.window - 1 if self.padding is None else self.padding
        return [(total // 2, total - total // 2)] * 2


@dataclasses.dataclass(frozen=True)
class MaxPoolSection(_PoolSection):
    maxpool_depth: bool = key(False, dialect="alexeyab")
    out_channels: int = key(1, minimum=1, dialect="alexeyab")
    antialiasing: int = key(0, minimum=0, dialect="alexeyab")

    def check(self, site: Site) -> None:
        if self.maxpool_depth and self.out_channels > site.channels:
            raise CfgError(f"out_channels={self.out_channels} is more than the {site.channels} channels")

    def apply(self, inputs: tuple[jax.Array, ...], dialect: str) -> jax.Array:
        [x] = inputs
        if self.maxpool_depth:
            x = jax.lax.pad(
                x, jnp.array(-jnp.inf, x.dtype), [(0, 0, 0)] * 3 + [(0, -x.shape[3] % self.out_channels, 0)]
            )
            y = x.reshape(*x.shape[:3], x.shape[3] // self.out_channels, self.out_channels).max(3)
        else:
            y = ops.max_pool(x, self.window, strides=1 if self.antialiasing else self.strides, padding=self.pairs)
        return blur(y, self.antialiasing, self.strides) if self.antialiasing else y


@dataclasses.dataclass(frozen=True)
class LocalAvgPool(_PoolSection):
    def apply(self, inputs: tuple[jax.Array, ...], dialect: str) -> jax.Array:
        return ops.avg_pool(inputs[0], self.window, strides=self.strides, padding=self.pairs)


@dataclasses.dataclass(frozen=True)
class AvgPoolSection(Stateless):
    def apply(self, inputs: tuple[jax.Array, ...], dialect: str) -> jax.Array:
        return inputs[0].mean((1, 2), keepdims=True)
