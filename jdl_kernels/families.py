"""The families of Pallas kernels, and which of them serves a layer on a device and on this JAX."""

import importlib
import importlib.util
from collections.abc import Sequence
from typing import Protocol, cast

import jax

from jdl_kernels.layers import HOPPER, Convolution, Layer, Target

_MODULES = {"mosaic": "jdl_kernels.gpu.mosaic", "triton": "jdl_kernels.gpu.triton", "tpu": "jdl_kernels.tpu"}
# The first that serves a layer runs it. A CPU prefers Triton's, whose interpreter is much the faster.
_ORDER = {"cuda": ("mosaic", "triton"), "tpu": ("tpu",), "cpu": ("triton", "mosaic")}


class Kernels(Protocol):
    """What the module of each family holds."""

    def why_unsupported(self, layer: Layer, target: Target) -> str | None:
        """Why the kernels cannot run this layer, or None if they can."""

    def tilings(self, layer: Layer) -> Sequence[tuple[int, ...]]:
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
        if target.capability != HOPPER:
            return f"the Mosaic GPU kernels need a GPU of compute capability 9.0, not {capability}"
    if family == "triton":
        if importlib.util.find_spec("jax.experimental.pallas.triton") is None:
            return f"jax {jax.__version__} has no Triton lowering"
        if target.capability < (8, 0):
            return f"the Triton kernels need a GPU of compute capability 8.0 or later, not {capability}"
    return None


def why_unsupported(family: str, layer: Layer, target: Target) -> str | None:
    """Why a family cannot run the layer on the target, or None if it can."""
    return why_unavailable(family, target) or load(family).why_unsupported(layer, target)


def run(family: str, layer: Layer, target: Target, *operands: jax.Array, tiles: Sequence[int] | None = None) -> jax.Array:
    """Computes a supported layer from arrays shaped as `layer.operands`, and packs any weights on the way."""
    kernels = load(family)
    if isinstance(layer, Convolution):
        operands = (operands[0], *kernels.pack(layer, *operands[1:3]), *operands[3:])
    return kernels.run(layer, target, *operands, tiles=tiles)
