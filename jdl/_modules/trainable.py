"""What the trainer asks of a model: how it is refitted to a data set, how it trains, and which files hold it."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from jdl._base.detector import DetectorSpec
from jdl._base.errors import JdlError
from jdl._modules import tensors
from jdl._modules.wrapping import variables_of

RARE_OBJECT = -4.5  # a logit: nearly every slot is empty, and a fresh head would spend its first steps learning so

Loss = Callable[..., dict[str, jax.Array]]


class Refit(NamedTuple):
    """The classes, input size and anchors that a data set asks of a model."""

    classes: int
    input_size: tuple[int, ...] | None
    anchors: str  # "auto", "fit" or "keep"
    fit_anchors: Callable[[int, DetectorSpec], np.ndarray]  # that many sizes, in fractions of the input
    earlier_anchors: Mapping[str, str]  # what `Trainable.anchors` gave, to take in place of fitting them again
    log: Callable[[str], None]
    inputs: Callable[[DetectorSpec, tuple[int, ...]], np.ndarray]  # a few of its images, as inputs of that size


class OwnRecipe(NamedTuple):
    """How a model's own file says to train it."""

    batch_size: int
    parts: int
    steps: int  # 0 if it does not say
    peak_rate: float
    schedule: Callable[[int], Any]
    loss: Loss  # also takes the number of images seen
    optimizer: Callable[..., Any]  # of a function that makes the weight decay of a given strength; for a rate of 1


class Trainable:
    """Any NNX module whose `detector_spec` has a loss. A file format subclasses this."""

    def __init__(self, model: Any) -> None:
        self.model = model

    def refitted(self, refit: Refit) -> Any:
        """Returns an eval-mode copy that suits the data set, with every weight that can be kept."""
        spec = getattr(self.model, "detector_spec", None)
        if not isinstance(self.model, nnx.Module) or spec is None or spec.loss is None:
            raise JdlError(
                "train: model must be a detector that jdl.load returned, or an NNX module whose detector_spec has a "
                f"loss; this is a {type(self.model).__name__}"
            )
        if refit.anchors == "fit":
            raise JdlError("train: anchors='fit' needs a Darknet network")
        model: Any = nnx.clone(self.model)
        if refit.input_size not in (None, tuple(spec.input_shape[:2])):
            if getattr(spec.decode, "has_fixed_size", False) or "detector_spec" not in vars(model):
                raise JdlError("train: input_size cannot change, as this model's priors or its detector_spec fix it")
            model.detector_spec = dataclasses.replace(spec, input_shape=(*refit.input_size, spec.input_shape[2]))
        for _, node in list(nnx.iter_graph(model)):
            refit_head(node, refit)
        model.eval()
        return model

    def loss(self) -> Loss:
        """Returns the loss that fine-tuning uses."""
        return self.model.detector_spec.loss

    def augmentation(self, make: Callable[..., Any]) -> Any:
        """Returns the default augmentation, by calling `make` with the fields of an `Augmentation`."""
        return make(jitter=0.2, flip=True, hue=0.05, saturation=1.5, exposure=1.5)

    def own_recipe(self, has_length: bool) -> OwnRecipe:
        """Returns the recipe in the model's own file. `has_length` says that the user gave steps or minutes."""
        raise JdlError("train: recipe='darknet' needs a Darknet network")

    def anchors(self) -> dict[str, str]:
        return {}

    def structure(self) -> dict[str, Any]:
        """What must not change when a run resumes, beyond the shapes of the weights."""
        return {}

    def facts(self) -> dict[str, Any]:
        """What `jdl.load` must know of a run, beyond its model's files."""
        return {}

    def write(self, folder: Path, stem: str, images_seen: int) -> None:
        tensors.save(self.model, folder / f"{stem}.safetensors")


@functools.singledispatch
def trainable(model: Any) -> Trainable:
    """A file format registers its own here."""
    return Trainable(model)


@functools.singledispatch
def refit_head(module: object, refit: Refit) -> None:
    """Changes a head's number of classes in place. Each kind of head registers itself here."""


def resize_entries(old: nnx.Module, new: nnx.Module, before: int, after: int, kept: int, bias: float) -> None:
    """Gives each anchor `after` filters in place of `before`. Keeps the first `kept`, and resets the others."""
    values = variables_of(old)
    for path, variable in variables_of(new).items():
        value = np.asarray(values[path][...])
        entries = value.reshape(*value.shape[:-1], -1, before)
        start = {"bias": bias, "scale": 1, "var": 1}.get(path[-1], 0)
        result = np.full((*entries.shape[:-1], after), start, value.dtype)
        result[..., :kept] = entries[..., :kept]
        variable.set_value(jax.device_put(result.reshape(*value.shape[:-1], -1)))


def set_bias(bias: nnx.Variable, entries: int, entry: int, value: float) -> None:
    values = np.array(bias[...])
    values[entry::entries] = value
    bias.set_value(jax.device_put(values))


def kernels(parameters: Any) -> Any:
    """A tree that is true at the leaves that weight decay is for."""
    return jax.tree.map(lambda leaf: leaf.ndim > 1, parameters)
