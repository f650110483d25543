"""The mistakes that any port can make, each as a change to a layer's module: jdl's own, or Flax's."""

import functools
from collections.abc import Iterator

import numpy as np
from flax import nnx

from jdl._modules.layers import Change, Layer, with_attributes
from jdl._modules.protocols import HasKernel, HasLayout, HasPadding, RunningNorm

SAME_PADDING = "it matches with TensorFlow's SAME padding, which puts more after the map than before it"
_PADDINGS = {
    "SAME": SAME_PADDING,
    "HALF": "it matches with half the window as padding on both sides, as in PyTorch's padding=k // 2",
    "VALID": "it matches with no padding",
}
_EPSILONS = {
    1e-6: "1e-6)",
    1e-5: "1e-5), the default of PyTorch and Flax",
    1e-4: "1e-4)",
    1e-3: "1e-3), as in Ultralytics and Keras",
}


def common_mistakes() -> Iterator[tuple[str, Change]]:
    for epsilon, text in _EPSILONS.items():
        cause = f"another batch norm epsilon matches: the dump divides by sqrt(variance + {text}"
        yield cause, functools.partial(with_epsilon, epsilon, False)
    for padding, cause in _PADDINGS.items():
        yield cause, functools.partial(with_padding, padding)
    yield (
        "it matches with the kernel's height and width swapped; OIHW becomes HWIO by (2, 3, 1, 0)",
        _with_swapped_kernel,
    )
    yield "the other reorg layout matches", _with_other_layout


def with_epsilon(epsilon: float, outside: bool, layer: Layer) -> nnx.Module | None:
    """Gives the layer's batch norms this epsilon. `outside` adds it after the square root."""
    module = nnx.clone(layer.module)
    norms = [node for _, node in nnx.iter_graph(module) if isinstance(node, RunningNorm)]
    if all((norm.epsilon, vars(norm).get("epsilon_outside", False)) == (epsilon, outside) for norm in norms):
        return None
    for norm in norms:
        norm.epsilon = epsilon
        norm.epsilon_outside = outside  # type: ignore[attr-defined]
    return module


def with_padding(name: str, layer: Layer) -> nnx.Module | None:
    module = layer.module
    if not isinstance(module, HasPadding) or module.padding == name:
        return None
    if isinstance(module, HasKernel) and max(module.kernel.shape[:-2]) == 1:
        return None
    if name == "HALF" and isinstance(module, nnx.Conv):
        halves = np.array(module.kernel_size) // 2 * (module.kernel_dilation or 1)
        return with_attributes(module, padding=tuple(halves.tolist()))
    return with_attributes(module, padding=name)


def _with_swapped_kernel(layer: Layer) -> nnx.Module | None:
    kernel = layer.module.kernel if isinstance(layer.module, HasKernel) else None
    if kernel is None or kernel.ndim != 4 or not 1 < kernel.shape[0] == kernel.shape[1]:
        return None
    return with_attributes(layer.module, kernel=nnx.Param(kernel[...].swapaxes(0, 1)))


def _with_other_layout(layer: Layer) -> nnx.Module | None:
    others = {"reorg": "reorg3d", "reorg3d": "reorg"}
    if not isinstance(layer.module, HasLayout) or str(layer.module.layout) not in others:
        return None
    return with_attributes(layer.module, layout=others[layer.module.layout])
