"""What the trainer asks of a model: how it is refitted to a data set, how it trains, and which files hold it."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from flax import nnx

from jdl._base.detector import DetectorSpec, count_classes, info_of
from jdl._base.errors import JdlError
from jdl._base.skeleton import Skeleton
from jdl._modules import tensors
from jdl._modules.wrapping import variables_of

RARE_OBJECT = -4.5  # A new filter's bias. Nearly every cell is empty, which a head need then not learn.

T = TypeVar("T")
Loss = Callable[..., dict[str, jax.Array]]


def _no_data(*_: object) -> np.ndarray:
    raise JdlError("this model cannot be refitted without a data set")


class Refit(NamedTuple):
    """The classes, task, input size and anchors that a data set asks of a model."""

    kept: tuple[int | None, ...]  # for each class of the data set, the model's class whose filters it keeps
    input_size: tuple[int, ...] | None = None
    anchors: str = "keep"  # or "auto" or "fit"
    fit_anchors: Callable[[int, DetectorSpec], np.ndarray] = _no_data  # that many sizes, in fractions of the input
    earlier_anchors: Mapping[str, str] = {}  # what `Trainable.anchors` gave, to take in place of fitting them again
    log: Callable[[str], None] = lambda _: None
    inputs: Callable[[DetectorSpec, tuple[int, ...]], np.ndarray] = _no_data  # a few images, as inputs of that size
    task: str = "detect"  # A model that cannot take it may ignore it: the trainer checks the result.
    old_task: str = "detect"  # the model's, which `Trainable.refitted` fills in for its heads
    skeleton: Skeleton | None = None  # for "pose"
    seed: int = 0  # of a new head's weights

    @property
    def classes(self) -> int:
        return len(self.kept)

    @property
    def keeps_any(self) -> bool:
        return any(index is not None for index in self.kept)

    def changes(self, classes: int) -> bool:
        """Whether a head with this many classes needs other filters, or another order."""
        return self.kept != tuple(range(classes))

    def entries(self, first: int) -> list[int | None]:
        """Returns `kept` for a head whose classes follow `first` other entries, which are all kept."""
        return [*range(first), *(None if index is None else first + index for index in self.kept)]


class OwnRecipe(NamedTuple):
    """How a model's own file says to train it."""

    batch_size: int
    parts: int
    steps: int  # 0 if it does not say
    peak_rate: float
    schedule: Callable[[int], jax.Array]
    loss: Loss  # also takes the number of images seen
    optimizer: Callable[..., Any]  # builds the optimiser from a weight-decay factory, at learning rate 1


class Trainable:
    """Any NNX module whose `detector_spec` has a loss. A file format subclasses this."""

    root: tuple[str, ...] = ()  # the path of the submodule that the layers' paths start from

    def __init__(self, model: Any) -> None:
        self.model = model

    def classes(self) -> int:
        """Returns the number of the model's classes, without a background. Raises if it cannot be trained.

        It is 0 if the heads are known to be untrained.
        """
        spec = info_of(self.model).spec
        if not isinstance(self.model, nnx.Module) or spec is None or spec.loss is None:
            raise JdlError(
                "the model to train must be a detector that jdl.load returned, or an NNX module whose "
                f"detector_spec has a loss; this is a {type(self.model).__name__}"
            )
        return count_classes(self.model, spec)

    def refitted(self, refit: Refit) -> Any:
        """Returns an eval-mode copy that suits the data set, with every weight that can be kept."""
        spec = self.model.detector_spec
        if refit.anchors == "fit":
            raise JdlError("anchors='fit' needs a Darknet network")
        model: Any = nnx.clone(self.model)
        refit = refit._replace(old_task=spec.task)
        new = refit_decoder(spec.decode, spec, refit)
        if refit.input_size not in (None, tuple(spec.input_shape[:2])):
            new = dataclasses.replace(new, input_shape=(refit.input_size[0], refit.input_size[1], spec.input_shape[2]))
        if new != spec:
            if "detector_spec" not in vars(model):
                raise JdlError("input_size cannot change, nor the task, as detector_spec is not an attribute")
            model.detector_spec = new
        heads = [node for _, node in nnx.iter_graph(model) if refit_head.dispatch(type(node)) is not _no_head]
        if not heads and any(old not in (None, new) for new, old in enumerate(refit.kept)):
            raise JdlError(
                "the data set has the model's classes in other places, and jdl cannot move the filters of a "
                "head of your own. Load the data with the model's class_names"
            )
        for head in heads:
            refit_head(head, refit)
        model.eval()
        return model

    def augmentation(self, make: Callable[..., T]) -> T:
        """Returns the default augmentation, by calling `make` with the fields of an `Augmentation`."""
        return make(jitter=0.2, flip=True, hue=0.05, saturation=1.5, exposure=1.5)

    def own_recipe(self, has_length: bool) -> OwnRecipe:
        """Returns the recipe in the model's own file. `has_length` says that the user gave steps or minutes."""
        raise JdlError("train: recipe='darknet' needs a Darknet network")

    def anchors(self) -> dict[str, str]:
        return {}

    def structure(self) -> dict[str, object]:
        """What must not change when a run resumes, beyond the shapes of the weights."""
        return {}

    def facts(self) -> dict[str, object]:
        """What `jdl.load` must know of a run, beyond its model's files."""
        return {}

    def write(self, folder: Path, stem: str, images_seen: int) -> None:
        tensors.save(self.model, folder / f"{stem}.safetensors")


@functools.singledispatch
def trainable(model: object) -> Trainable:
    """A file format registers its own here."""
    return Trainable(model)


@functools.singledispatch
def refit_head(module: object, refit: Refit) -> None:
    """Changes a head's classes in place. Each kind of head registers itself here."""


_no_head = refit_head.dispatch(object)


@functools.singledispatch
def refit_decoder(decode: object, spec: DetectorSpec, refit: Refit) -> DetectorSpec:
    """Returns the spec for the refit's task. A decoder for several tasks, or for one size, registers here."""
    return spec


def take_entries(array: np.ndarray, before: int, entries: Sequence[int | None], blank: float) -> np.ndarray:
    """Picks from each anchor's `before` entries, along the last axis. An entry of None is filled with `blank`."""
    groups = array.reshape(*array.shape[:-1], -1, before)
    groups = np.concatenate([groups, np.full_like(groups[..., :1], blank)], -1)
    return groups[..., [before if entry is None else entry for entry in entries]].reshape(*array.shape[:-1], -1)


def take_filters(old: nnx.Module, new: nnx.Module, before: int, entries: Sequence[int | None], bias: float) -> None:
    """Gives `new` these of each anchor's `before` filters in `old`. For None it gets a blank filter with this bias."""
    values = variables_of(old)
    for path, variable in variables_of(new).items():
        blank = {"bias": bias, "scale": 1, "var": 1}.get(path[-1], 0)
        variable.set_value(jax.device_put(take_entries(np.asarray(values[path][...]), before, entries, blank)))


def blank_filters(model: nnx.Module) -> dict[int, np.ndarray]:
    """Finds the filters that refitting has left blank. Gives a mask of them by the id of their kernel and bias."""
    masks: dict[int, np.ndarray] = {}
    for _, node in nnx.iter_modules(model):
        kernel, bias = (vars(node).get(name) for name in ("kernel", "bias"))
        if isinstance(kernel, nnx.Param) and isinstance(bias, nnx.Param) and kernel.shape[-1:] == bias.shape:
            masks[id(kernel)] = masks[id(bias)] = (
                np.count_nonzero(np.asarray(kernel[...]).reshape(-1, bias.shape[0]), 0) == 0
            )
    return masks


def set_bias(bias: nnx.Variable, entries: int, entry: int, value: float) -> None:
    values = np.array(bias[...])
    values[entry::entries] = value
    bias.set_value(jax.device_put(values))


def kernels(parameters: T) -> T:
    """Returns a mask of the leaves that weight decay applies to."""
    return jax.tree.map(lambda leaf: leaf.ndim > 1, parameters)
