"""What jdl recognises in a module by its attributes, whether the module is jdl's, Flax's or a user's."""

from collections.abc import Mapping
from typing import Protocol, runtime_checkable

from flax import nnx


@runtime_checkable
class HasKernel(Protocol):
    kernel: nnx.Variable


@runtime_checkable
class HasActivation(Protocol):
    activation: object


@runtime_checkable
class HasPadding(Protocol):
    padding: object


@runtime_checkable
class HasLayout(Protocol):
    layout: str


@runtime_checkable
class Transposed(Protocol):
    """A transposed convolution whose kernel is PyTorch's, with other axes."""

    output_padding: object
    feature_group_count: int


@runtime_checkable
class RunningNorm(Protocol):
    """A batch norm."""

    mean: nnx.Variable
    var: nnx.Variable
    bias: nnx.Variable | None
    epsilon: float
    use_running_average: bool


@runtime_checkable
class HasAliases(Protocol):
    @property
    def layer_aliases(self) -> Mapping[str, str]:
        """The submodule's path for each other name that a dump may give a layer."""
