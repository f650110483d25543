"""What a kind of cfg section must say about itself."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, NewType

from flax import nnx

from jdl._base.errors import CfgError

ActivationName = NewType("ActivationName", str)
LINEAR = ActivationName("linear")
LOGISTIC = ActivationName("logistic")


def key(
    default: Any = dataclasses.MISSING,
    *,
    minimum: int | None = None,
    maximum: int | None = None,
    dialect: str | None = None,
) -> Any:
    """A field with limits, or one that only one fork of Darknet reads."""
    metadata = {"minimum": minimum, "maximum": maximum, "dialect": dialect}
    return dataclasses.field(default=default, metadata={k: v for k, v in metadata.items() if v is not None})


def keys(text: str) -> frozenset[str]:
    return frozenset(text.split())


@dataclasses.dataclass(frozen=True)
class Site:
    """Where in its network a layer is built.

    Attributes:
        index: the layer's index, from 0.
        shapes: (height, width, channels) of each of its sources, at the cfg's input size.
        dialect: "alexeyab" or "pjreddie".
        earlier: the modules of the layers before it.

    Example:
        >>> jdl.darknet.Site(index=3, shapes=((13, 13, 64),), dialect="alexeyab").channels
        64
    """

    index: int
    shapes: tuple[tuple[int, ...], ...]
    dialect: str
    earlier: Sequence[Any] = ()

    @property
    def channels(self) -> int:
        """The channels of the first source."""
        return self.shapes[0][2]


class Weight(NamedTuple):
    """One array of a weights file.

    Attributes:
        name: what error messages call it.
        variable: the variable that holds it.
        axes: the variable's axes in the file's order, or None if the orders are the same.

    Example:
        >>> kernel = nnx.Param(jnp.zeros((3, 3, 4, 8)))
        >>> jdl.darknet.Weight("kernel", kernel, axes=(3, 2, 0, 1)).file_shape
        (8, 4, 3, 3)
    """

    name: str
    variable: nnx.Variable
    axes: tuple[int, ...] | None = None

    @property
    def file_shape(self) -> tuple[int, ...]:
        shape = self.variable.shape
        return shape if self.axes is None else tuple(shape[axis] for axis in self.axes)


@dataclasses.dataclass(frozen=True)
class Section:
    """A kind of layer. Subclass it as a frozen dataclass whose fields are the cfg's keys.

    A field may be an int, float, bool, str or Literal, a tuple of ints or floats, or optional.

    Example:
        >>> @dataclasses.dataclass(frozen=True)
        ... class Normalize(jdl.darknet.Section):
        ...     scale: float = 20.0
        ...
        ...     def build(self, site, rngs):
        ...         return jdl.nn.L2Normalize(site.channels, initial_scale=self.scale)
        ...
        ...     def weights(self, module):
        ...         return [jdl.darknet.Weight("scale", module.scale)]
    """

    # Keys that leave the forward pass as it is; Darknet reads these in every section.
    ignored_keys: ClassVar[frozenset[str]] = keys(
        "stopbackward onlyforward dont_update burnin_update train_only_bn learning_rate smooth clip truth dontsave"
    )
    # Keys that change the result, and are refused unless they are 0.
    unsupported_keys: ClassVar[frozenset[str]] = keys("dontload dontloadscales numload")

    def sources(self) -> tuple[int, ...]:
        """The layers whose outputs this one takes. Those below 0 count back from it."""
        return (-1,)

    def build(self, site: Site, rngs: nnx.Rngs) -> Callable[..., Any]:
        """Returns a module or a function that takes an NHWC array for each source and returns one."""
        raise CfgError(f"{type(self).__name__} must define build()")

    def weights(self, module: Any) -> list[Weight]:
        """What the weights file holds for this layer, in order. It drives both reading and writing."""
        return []

    def refusal(self) -> str | None:
        """Why this layer can be counted in a summary but not run."""
        return None


def absolute(source: int, index: int, name: str) -> int:
    """The layer that `source` means in layer `index`; -1 is the network's input."""
    target = source + index if source < 0 else source
    if not (0 <= target < index or (index, source) == (0, -1)):
        earlier = f"only layers 0 to {index - 1} come before it" if index else "no layer comes before it"
        raise CfgError(f"{name} {source} is out of range: this is layer {index}, so {earlier}")
    return target
