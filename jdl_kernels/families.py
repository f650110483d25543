"""The families of Pallas kernels, and which of them serves a layer on a device and on this JAX."""

import importlib
import importlib.util
from collections.abc import Sequence
from typing import NamedTuple, Protocol, cast

import jax
import jax.numpy as jnp

from jdl_kernels.geometry import Shape
from jdl_kernels.layers import BLACKWELL, HOPPER, Convolution, Layer, Target

_MODULES = {"mosaic": "jdl_kernels.gpu.mosaic", "triton": "jdl_kernels.gpu.triton", "tpu": "jdl_kernels.tpu"}
# The first that serves a layer runs it. A CPU prefers Triton's, whose interpreter is much the faster.
_ORDER = {"cuda": ("mosaic", "triton"), "tpu": ("tpu",), "cpu": ("triton", "mosaic")}


class Choice(NamedTuple):
    """A family of kernels, and its tiles unless they are the default ones."""

    family: str
    tiles: tuple[int, ...] | None = None


class Packing(NamedTuple):
    """Says that a convolution's weights have been packed already: by which family, and from what shape of kernel."""

    family: str
    kernel: Shape


class Kernels(Protocol):
    """What the module of each family holds."""

    def why_unsupported(self, layer: Layer, target: Target) -> str | None:
        """Why the kernels cannot run this layer, or None if they can."""

    def tilings(self, layer: Layer, target: Target) -> Sequence[tuple[int, ...]]:
        """The tilings worth timing for a supported layer, the default first."""

    def pack(self, layer: Convolution, kernel: jax.Array, bias: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The weights as `run` takes them. Their layout depends on neither the image nor the tiles."""

    def unpack(self, layer: Convolution, kernel: jax.Array, bias: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Undoes `pack`."""

    def run(self, layer: Layer, target: Target, *operands: jax.Array, tiles: Sequence[int] | None = None) -> jax.Array:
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


def why_unavailable(family: str, target: Target) -> str | None:
    """Why a family cannot run at all on the target or on this JAX, or None if it can."""
    capability = "{}.{}".format(*target.capability)
    if family == "mosaic":
        if jax.__version_info__ < (0, 11, 2):
            return f"the Mosaic GPU kernels need jax 0.11.2 or later, not {jax.__version__}"
        if target.capability not in (HOPPER, BLACKWELL):
            return f"the Mosaic GPU kernels need a GPU of compute capability 9.0 or 10.0, not {capability}"
    if family == "triton":
        if importlib.util.find_spec("jax.experimental.pallas.triton") is None:
            return f"jax {jax.__version__} has no Triton lowering"
        if target.capability < (8, 0):
            return f"the Triton kernels need a GPU of compute capability 8.0 or later, not {capability}"
    return None


def why_unsupported(family: str, layer: Layer, target: Target) -> str | None:
    """Why a family cannot run the layer on the target, or None if it can."""
    return why_unavailable(family, target) or load(family).why_unsupported(layer, target)


def run(choice: Choice, layer: Layer, target: Target, *operands: jax.Array, packing: Packing | None = None) -> jax.Array:
    """Computes a supported layer. It packs any weights on the way, unless the same family has done so."""
    kernels = load(choice.family)
    if isinstance(layer, Convolution) and packing != Packing(choice.family, layer.kernel):
        x, kernel, bias, *residual = unpacked(layer, packing, *operands)
        operands = (x, *kernels.pack(layer, kernel, bias), *residual)
    return kernels.run(layer, target, *operands, tiles=choice.tiles)


def unpacked(layer: Convolution, packing: Packing | None, x: jax.Array, *others: jax.Array) -> list[jax.Array]:
    """A convolution's operands, shaped as `layer.operands`. A missing bias becomes zeros."""
    if packing is not None:
        return [x, *load(packing.family).unpack(layer, *others[:2]), *others[2:]]
    return [x, *others] if len(others) > 1 else [x, *others, jnp.zeros(layer.kernel[3], x.dtype)]
