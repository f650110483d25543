"""The same layers and networks in PyTorch: eager, channels last, with cuDNN's own autotuning."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import functional

from jdl._graph import nodes
from jdl._graph.plan import Node, Plan
from jdl_kernels.layers import Convolution, PallasLayer, Reorg

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "linear": lambda z: z,
    "leaky": functools.partial(functional.leaky_relu, negative_slope=0.1, inplace=True),
    "mish": functools.partial(functional.mish, inplace=True),
}


class Torch:
    """Takes and gives NHWC arrays and HWIO kernels, and computes on `device`."""

    def __init__(self, device: str, dtype: str) -> None:
        torch.backends.cudnn.benchmark = True
        self._device = device
        self._dtype = getattr(torch, dtype)

    def layer(self, layer: PallasLayer, operands: Sequence[ArrayLike]) -> Callable[[], list[Tensor]]:
        if isinstance(layer, Reorg):
            x = self.tensor(operands[0])
            return lambda: [_reorg(layer.stride, layer.layout, x)]
        x, kernel, bias, *residual = operands
        tensors = [*self._weights(kernel, bias), *map(self.tensor, [x, *residual])]
        return lambda: [_convolve(layer, False, *tensors)]

    def network(self, plan: Plan, x: ArrayLike) -> Callable[[], list[Tensor]]:
        translated = plan.with_nodes([Node(self.translate(op), inputs, outputs) for op, inputs, outputs in plan.nodes])
        return functools.partial(run_plan, translated, self.tensor(x))

    def wait(self, results: object) -> None:
        if self._device == "cuda":
            torch.cuda.synchronize()

    def to_numpy(self, tensor: Tensor) -> np.ndarray:
        return tensor.permute(0, 2, 3, 1).float().cpu().numpy()

    def tensor(self, array: ArrayLike, order: Sequence[int] = (0, 3, 1, 2)) -> Tensor:
        tensor = torch.from_numpy(np.array(array, np.float32)).to(self._device, self._dtype).permute(*order)
        return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor

    def _weights(self, kernel: ArrayLike, bias: ArrayLike) -> list[Tensor]:
        return [self.tensor(kernel, (3, 2, 0, 1)), self.tensor(bias, (0,))]

    def translate(self, op: object) -> Callable[..., Tensor]:
        match op:
            case nodes.Conv():
                return functools.partial(_convolve, op, op.pooled, *self._weights(op.folded_kernel(), op.bias))
            case nodes.MaxPool():
                return functools.partial(_max_pool, op)
            case nodes.Upsample():
                return functools.partial(functional.interpolate, scale_factor=op.factors)
            case nodes.Add():
                return torch.add
            case nodes.Concat():
                return lambda *xs: torch.cat(xs, 1)
            case nodes.SliceChannels():
                return lambda x: x[:, op.first : op.end]
            case nodes.Reorg(inverse=False):
                return functools.partial(_reorg, op.stride, op.layout)
        raise NotImplementedError(f"{op} has no PyTorch form here")


def run_plan(plan: Plan, x: Tensor) -> list[Tensor]:
    """Frees each map after its last reader, as a module's forward pass would."""
    tensors = {plan.input: x}
    uses = plan.uses()
    for op, inputs, [output] in plan.nodes:
        tensors[output] = op(*(tensors[value] for value in inputs))
        for value in inputs:
            uses[value] -= 1
            if not uses[value]:
                del tensors[value]
    return [tensors[value] for value in plan.outputs]


def _convolve(
    conv: Convolution | nodes.Conv, pooled: bool, kernel: Tensor, bias: Tensor, x: Tensor, *residual: Tensor
) -> Tensor:
    strides, padding, dilation, groups = conv.geometry
    z = functional.conv2d(x, kernel, bias, strides, [before for before, _ in padding], dilation, groups)
    y = ACTIVATIONS[conv.activation](functional.max_pool2d(z, 2) if pooled else z)
    return y.add_(residual[0]) if residual else y


def _max_pool(pool: nodes.MaxPool, x: Tensor) -> Tensor:
    (top, bottom), (left, right) = pool.geometry.padding
    if (top, left) != (bottom, right):
        x = functional.pad(x, (left, right, top, bottom), value=-np.inf)
        top = 0
        left = 0
    return functional.max_pool2d(x, pool.window, pool.geometry.strides, (top, left))


def _reorg(s: int, layout: str, x: Tensor) -> Tensor:
    n, c, h, w = x.shape
    blocks = x.reshape(n, c // s**2, h, s, w, s) if layout == "reorg" else x.reshape(n, c, h // s, s, w // s, s)
    y = blocks.permute(0, 3, 5, 1, 2, 4).reshape(n, c * s**2, h // s, w // s)
    return y.contiguous(memory_format=torch.channels_last)
