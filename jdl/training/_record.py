"""What a run remembers besides its arrays, and what it tells its callback."""

import dataclasses
import hashlib
from typing import NamedTuple

from flax import nnx

from jdl._base.detector import require_spec
from jdl._base.errors import JdlError
from jdl._base.migrations import Json
from jdl._modules.trainable import trainable
from jdl.data import Augmentation, Dataset
from jdl.evaluation import Evaluation
from jdl.training._recipes import Recipe
from jdl.training._settings import Settings


class Progress(NamedTuple):
    """What the `callback` of `train` gets after each update. If the callback returns True, the run stops.

    Attributes:
        step: the number of the update, from 1.
        share: how much of the run is done, from 0 to 1.
        seconds: the time since the run began.
        loss: each term of the loss, on this update's batch.
        rate: this update's learning rate, or None with an optimiser of your own.
        evaluation: the validation scores, if the model was validated after this update, or else None.
        best_map50: the best validation mAP@0.5 so far, the starting model's included, or None.
        best_step: the update that reached it.

    Example:
        >>> def no_gain_in_500_steps(progress: jdl.training.Progress) -> bool:
        ...     return progress.evaluation is not None and progress.step - progress.best_step >= 500
    """

    step: int
    share: float
    seconds: float
    loss: dict[str, float]
    rate: float | None
    evaluation: Evaluation | None
    best_map50: float | None
    best_step: int


@dataclasses.dataclass
class RunRecord:
    identity: dict[str, str]  # what must not change when it resumes
    finished: list[float | None] | None = None  # the limits on steps and minutes, once one is reached
    step: int = 0
    seconds: float = 0.0
    setup_seconds: float = 0.0
    validation_seconds: float = 0.0  # of the last one
    validated_at: float = 0.0  # the share of the run that was done at the last validation
    start_map50: float | None = None  # if the starting model could be scored
    start_ap50: list[float] | None = None
    familiarity: float = 0.0  # from which the recipe takes its pace
    best_map50: float | None = None
    best_step: int = 0
    history: list[Json] = dataclasses.field(default_factory=list)
    unlogged: dict[str, float] = dataclasses.field(default_factory=dict)  # sums of the terms since the last row

    def add(self, terms: dict[str, float]) -> None:
        self.step += 1
        self.unlogged = {name: self.unlogged.get(name, 0.0) + value for name, value in terms.items()}

    def log(self, rate: float | None) -> None:
        """Adds a row for this step to the history, unless it has one."""
        if not (count := self.step - (self.history[-1]["step"] if self.history else 0)):
            return
        loss = {name: total / count for name, total in self.unlogged.items()}
        self.history.append({"step": self.step, "seconds": round(self.seconds, 2), "rate": rate, "loss": loss})
        self.unlogged = {}

    def require_same(self, identity: dict[str, str], where: object) -> None:
        for name, value in identity.items():
            if (before := self.identity.get(name)) != value:
                detail = "" if value.startswith("#") else f" ({before}, not {value})"
                raise JdlError(f"{where}: cannot resume, as the run began with a different {name}{detail}")


def identity_of(model: nnx.Module, dataset: Dataset, recipe: Recipe, settings: Settings) -> dict[str, str]:
    facts = {
        "list of classes": hashed(dataset.names),
        "recipe": settings.recipe,
        "batch size": recipe.batch_size,
        "accumulate": recipe.accumulate,
        "seed": settings.seed,
        "input shape": require_spec("train", model).input_shape,
    }
    if isinstance(recipe.augmentation, Augmentation):
        facts |= {name: float(value) for name, value in vars(recipe.augmentation).items()}
    else:
        facts["augmentation"] = "a function"
    if dataset.skeleton:
        facts["skeleton"] = hashed(tuple(dataset.skeleton))
    facts |= {name: hashed(value) for name, value in trainable(model).structure().items()}
    return {name: str(value) for name, value in facts.items()}


def hashed(value: object) -> str:
    return "#" + hashlib.sha256(ascii(value).encode()).hexdigest()
