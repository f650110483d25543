"""The families of Pallas kernels, and which of them serves a layer on a device and on this JAX."""

import importlib
from collections.abc import Sequence
from typing import NamedTuple, Protocol, cast

import jax
import jax.numpy as jnp

from jdl_kernels.geometry import Geometry
from jdl_kernels.layers import HOPPER, Convolution, PallasLayer, Target

_MODULES = {"mosaic": "jdl_kernels.gpu.mosaic", "triton": "jdl_kernels.gpu.triton", "tpu": "jdl_kernels.tpu"}
# The first that serves a layer runs it. A CPU prefers Triton's, whose interpreter is much faster.
_ORDER = {"cuda": ("mosaic", "triton"), "tpu": ("tpu",), "cpu": ("triton", "mosaic")}


class Choice(NamedTuple):
    """A family of kernels, and its tiles unless they are the default ones."""

    family: str
    tiles: tuple[int, ...] | None = None


class Packing(NamedTuple):
    """Says which family has packed a convolution's weights, and for what."""

    family: str
    layer: Convolution

    @classmethod
    def of(cls, family: str, layer: Convolution) -> "Packing":
        """Drops the parts of the layer that packed weights do not depend on."""
        geometry = Geometry((), (), (), layer.geometry.groups)
        return cls(family, Convolution((), layer.kernel, layer.dtype, geometry, exact=layer.exact))


class Kernels(Protocol):
    """What the module of each family holds."""

    def why_unsupported(self, layer: PallasLayer, target: Target) -> str | None:
        """Why the kernels cannot run this layer on the target or on this JAX, or None if they can."""

    def tilings(self, layer: PallasLayer, target: Target) -> Sequence[tuple[int, ...]]:
        """The tilings worth timing for a supported layer, the default first."""

    def unconfirmed_tilings(self, layer: PallasLayer, target: Target) -> Sequence[tuple[int, ...]]:
        """Further tilings that no interpreter can check. They are used only once a device has confirmed them."""

    def pack(self, layer: Convolution, kernel: jax.Array, bias: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The weights as `run` takes them. Their layout depends on neither the image nor the tiles."""

    def unpack(self, layer: Convolution, kernel: jax.Array, bias: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Undoes `pack`."""

    def run(
        self, layer: PallasLayer, target: Target, *operands: jax.Array, tiles: Sequence[int] | None = None
    ) -> jax.Array:
        """Computes a supported layer from x and, for a convolution, the packed weights and any residual."""


def load(family: str) -> Kernels:
    """Imports the kernels. That is left until they are needed, since Pallas is slow to import."""
    return cast(Kernels, importlib.import_module(_MODULES[family]))


def target_of(platform: str) -> Target:
    """The device that a program for a platform will run on. With no GPU at hand, JAX compiles for Hopper."""
    if platform not in ("gpu", "cuda"):
        return Target(platform)
    device = jax.default_device.value
    try:
        device = device if hasattr(device, "compute_capability") else jax.local_devices(backend="gpu")[0]
    except RuntimeError:
        return Target("cuda", HOPPER)
    major, _, minor = str(getattr(device, "compute_capability", "")).partition(".")
    return Target("cuda", (int(major), int(minor))) if major.isdigit() else Target("another GPU")


def candidates(target: Target) -> Sequence[str]:
    """The families that are written for the target's platform, the preferred first."""
    return _ORDER.get(target.platform, ())


def why_unsupported(family: str, layer: PallasLayer, target: Target) -> str | None:
    """Why a family cannot run the layer on the target, or None if it can."""
    try:
        kernels = load(family)
    except ImportError as error:
        return f"the {family.capitalize()} kernels cannot be imported with jax {jax.__version__} ({error})"
    return kernels.why_unsupported(layer, target)


def run(
    choice: Choice, layer: PallasLayer, target: Target, *operands: jax.Array, packing: Packing | None = None
) -> jax.Array:
    """Computes a supported layer. It packs any weights on the way, unless `packing` says that they are ready."""
    kernels = load(choice.family)
    if isinstance(layer, Convolution) and packing != Packing.of(choice.family, layer):
        x, kernel, *others = unpacked(packing, *operands)
        bias = others[0] if others else jnp.zeros(layer.kernel[3], x.dtype)
        operands = (x, *kernels.pack(layer, kernel, bias), *others[1:])
    return kernels.run(layer, target, *operands, tiles=choice.tiles)


def unpacked(packing: Packing | None, x: jax.Array, *others: jax.Array) -> list[jax.Array]:
    """A convolution's operands, with the kernel in HWIO."""
    if packing is None:
        return [x, *others]
    return [x, *load(packing.family).unpack(packing.layer, *others[:2]), *others[2:]]
