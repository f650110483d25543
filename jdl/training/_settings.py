"""What a user can choose about a run."""

import dataclasses
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import optax
from flax import nnx

from jdl._base import checks
from jdl._base.choices import TASKS
from jdl._base.errors import JdlError
from jdl.data import Augmentation, Augmenter

T = TypeVar("T", "Settings", Augmentation)
Frozen = int | nnx.filterlib.Filter | Sequence[int | nnx.filterlib.Filter]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """The keyword arguments of `train`. Where one is None, the recipe decides.

    Attributes:
        task: "detect", "segment", "pose" or "obb". By default it is the model's, or that of a `Dataset` if the model
            finds only boxes. A model gets a new head for a new task.
        recipe: "finetune" suits small data sets: AdamW with warm-up and cosine decay, a true CIoU loss and an average
            of the weights. "darknet" follows the cfg's batch, loss, SGD and schedule.
        minutes, steps: the schedule is fitted to end after this time, set-up and validation included, or after this
            many updates; whichever comes first.
        batch_size: the number of images in one update, over all devices and hosts.
        accumulate: work through each batch in this many parts, to save memory.
        learning_rate: the peak learning rate. By default it is lower the more of the task the model knows.
        optimizer: an optax optimiser of your own, with its own rate. It gets the `nnx.State` of what is trained, and
            the loss as `value` if it takes one.
        ema_decay: the decay of the weights' moving average, which is what is validated and saved. It rises to this as
            the run goes on. 0 keeps no average.
        augmentation: a `jdl.data.Augmentation`, a dict of the fields to change in the recipe's, or a function as in
            `jdl.data.batches`.
        input_size: (height, width), in place of the model's.
        anchors: "fit" them to the data, "keep" the cfg's, or "auto": fit them if all the classes are new.
        freeze: what stays as it is: the number of first layers, as `jdl.summarize` lists them; a submodule's path,
            such as "backbone"; an NNX filter; or a list of these. Their batch norms keep their statistics too.
        bfloat16: compute in bfloat16, with float32 weights. This is for accelerators.
        low_memory: recompute activations instead of storing them.
        devices: the number of devices to use; by default all.
        validations: how often to validate, evenly spaced and the last at the end.
        seed: the seed of the batches.

    Example:
        >>> jdl.training.Settings(minutes=0)
        Traceback (most recent call last):
        jdl._base.errors.JdlError: train: minutes must be a number above 0, not 0
    """

    task: str | None = None
    recipe: str = "finetune"
    minutes: float | None = None
    steps: int | None = None
    batch_size: int | None = None
    accumulate: int | None = None
    learning_rate: float | None = None
    optimizer: optax.GradientTransformation | None = None
    ema_decay: float | None = None
    augmentation: Augmentation | Mapping[str, float] | Augmenter | None = None
    input_size: int | Sequence[int] | None = None
    anchors: str = "auto"
    freeze: Frozen = None
    bfloat16: bool = False
    low_memory: bool = False
    devices: int | None = None
    validations: int = 10
    seed: int = 0

    def __post_init__(self) -> None:
        checks.choice("train", "task", self.task or "detect", TASKS)
        checks.choice("train", "recipe", self.recipe, ("finetune", "darknet"))
        checks.choice("train", "anchors", self.anchors, ("auto", "fit", "keep"))
        for name in ("steps", "batch_size", "accumulate", "devices", "validations"):
            if (value := getattr(self, name)) is not None or name == "validations":
                object.__setattr__(self, name, checks.positive("train", name, value))
        for name in ("minutes", "learning_rate"):
            if (value := getattr(self, name)) is not None:
                if not (isinstance(value, numbers.Real) and 0 < float(value) < math.inf):
                    raise JdlError(f"train: {name} must be a number above 0, not {value!r}")
                object.__setattr__(self, name, float(value))
        if self.ema_decay is not None and not (isinstance(self.ema_decay, numbers.Real) and 0 <= self.ema_decay < 1):
            raise JdlError(f"train: ema_decay must be from 0 to below 1, not {self.ema_decay!r}")
        if not isinstance(self.seed, numbers.Integral) or self.seed < 0:
            raise JdlError(f"train: seed must be an integer from 0, not {self.seed!r}")
        if self.optimizer is not None and not isinstance(self.optimizer, optax.GradientTransformation):
            raise JdlError(f"train: optimizer must come from optax, as in optax.adam(1e-3), not {self.optimizer!r}")
        if self.optimizer is not None and self.learning_rate is not None:
            raise JdlError("train: an optimizer has its own learning rate, so leave learning_rate out")


def with_changes(base: T, changes: Mapping[str, Any], kind: str) -> T:
    for name in changes:
        checks.choice("train", kind, name, [field.name for field in dataclasses.fields(base)])
    return dataclasses.replace(base, **changes)
