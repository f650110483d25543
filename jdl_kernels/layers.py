"""What a Pallas kernel is asked to compute. These are hashable, and hold no arrays."""

import math
from typing import NamedTuple

from jdl_kernels.geometry import Geometry, Shape

HOPPER = (9, 0)
BLACKWELL = (10, 0)
_MAX_GPU_ELEMENTS = 2**31 - 2**20  # indices are int32, and a last tile runs past the end
_GPU_FLOATS = ("float32", "bfloat16", "float16")


class Target(NamedTuple):
    """Where a kernel runs. A CPU interprets the kernel that a GPU of that capability would get."""

    platform: str  # "cuda", "tpu" or "cpu"; no other has kernels
    capability: tuple[int, int] = HOPPER

    @property
    def interpreted(self) -> bool:
        return self.platform == "cpu"


class Convolution(NamedTuple):
    """activation(conv(x, kernel) + bias) + residual, for NHWC and HWIO."""

    x: Shape
    kernel: Shape
    dtype: str
    geometry: Geometry
    activation: str = "linear"
    residual: bool = False
    exact: bool = False  # full float32 products, where the matrix units would round their operands

    @property
    def output(self) -> Shape:
        return self.geometry.output_shape(self.x, self.kernel)

    @property
    def depthwise(self) -> bool:
        return self.geometry.groups > 1 and self.kernel[2] == 1

    @property
    def operands(self) -> list[Shape]:
        """The shapes of x, the kernel, the bias and any residual."""
        return [self.x, self.kernel, self.kernel[3:], *[self.output] * self.residual]

    def __str__(self) -> str:
        strides, padding, dilation, groups = self.geometry
        words = [f"conv {self.dtype} {_joined(self.x)} by {_joined(self.kernel)}"]
        words += [f"stride {_joined(strides)}"] * (max(strides) > 1)
        words += [f"pad {_joined(sum(padding, ()))}"] * any(map(any, padding))
        words += [f"dilation {_joined(dilation)}"] * (max(dilation) > 1)
        words += [f"groups {groups}"] * (groups > 1)
        return " ".join([*words, self.activation, *["residual"] * self.residual, *["exact"] * self.exact])


class Reorg(NamedTuple):
    """Darknet's reorg of NHWC images, in the layout "reorg" or "reorg3d", or its inverse."""

    x: Shape
    dtype: str
    stride: int
    layout: str
    inverse: bool = False

    @property
    def output(self) -> Shape:
        n, h, w, c = self.x
        s = self.stride
        return (n, h * s, w * s, c // s**2) if self.inverse else (n, h // s, w // s, c * s**2)

    @property
    def operands(self) -> list[Shape]:
        return [self.x]

    def __str__(self) -> str:
        return f"{'inverse ' * self.inverse}{self.layout} {self.dtype} {_joined(self.x)} stride {self.stride}"


PallasLayer = Convolution | Reorg


def common_limits(layer: PallasLayer) -> str | None:
    """Why neither the GPU nor the TPU kernels can run this layer, or None if there is no such reason."""
    if len(layer.x) != 4:
        return "the Pallas kernels are two-dimensional"
    if not all(isinstance(size, int) and size > 0 for shape in layer.operands for size in shape):
        return "the Pallas kernels need fixed sizes above zero"
    if isinstance(layer, Convolution) and min(map(min, layer.geometry.padding)) < 0:
        return "the Pallas kernels take no negative padding"
    return None


def gpu_limits(layer: PallasLayer) -> str | None:
    """Why no GPU kernel can run this layer, or None if there is no such reason."""
    if reason := common_limits(layer):
        return reason
    dtypes = (*_GPU_FLOATS, "int32", "int8", "uint8") if isinstance(layer, Reorg) else _GPU_FLOATS
    if layer.dtype not in dtypes:
        return f"the GPU kernel takes {', '.join(dtypes)}, not {layer.dtype}"
    largest = max(map(math.prod, [*layer.operands, layer.output]))
    if largest > _MAX_GPU_ELEMENTS:
        return f"the GPU kernels index with 32 bits, and an array here has {largest} elements"
    return None


def _joined(sizes: Shape) -> str:
    return "x".join(map(str, sizes))
