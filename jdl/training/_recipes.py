"""The two ways to train: jdl's for fine-tuning, and the one in a model's own file."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import optax
from flax import nnx

from jdl._base.detector import require_spec
from jdl._base.errors import JdlError
from jdl._modules.trainable import Loss, Trainable, trainable
from jdl.data import Augmentation, Augmenter, Dataset, task_of
from jdl.training._settings import Settings, with_changes

_BATCH = 8
_EPOCHS = 100
_MIN_STEPS = 1000
_WARM_UP_STEPS = 100
_RATE = 2e-3
_GENTLE = 1 / 150  # the share of that rate for a model to which nothing is new
_KEEPS_STATISTICS = 0.75  # the familiarity above which batch norm stays in eval mode
_DECAY = 0.05
_EMA_DECAY = 0.999
_MIN_VISIBLE = 0.4  # people seldom label an object that is mostly out of the image


class Pace(NamedTuple):
    """How fast the parts of a model learn. The numbers multiply the recipe's rate."""

    trained: float = 1.0
    blank: float = 1.0  # for the filters of new classes
    keeps_statistics: bool = False  # batch norm stays in eval mode


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    batch_size: int
    accumulate: int
    steps: int | None
    augmentation: Augmentation | Augmenter
    loss: Loss  # of (outputs, boxes, labels, size, images seen, *the task's targets)
    # Takes a mask of the entries that decay, and builds the optimiser of the parameter vector at learning rate 1.
    optimizer: Callable[[jax.Array], optax.GradientTransformation]
    rate: Callable[[int, float], float]  # of the update's number from 1, and the share of the run done after it
    ema_decay: float
    pace: Callable[[float], Pace] = lambda _: Pace()  # for a familiarity; see _familiarity.py
    follows_validation: bool = False  # the scores correct the familiarity, and may undo harm

    def averaging(self, number: int) -> float:
        """Returns the average's decay at this update. It starts at 0, so that the first weights are soon forgotten."""
        return min((number - 1) / (number + 9), self.ema_decay)


def recipe_for(
    model: nnx.Module, settings: Settings, dataset: Dataset, devices: int, log: Callable[[str], None]
) -> Recipe:
    recipe = (
        _fine_tuning(trainable(model), settings, len(dataset), devices)
        if settings.recipe == "finetune"
        else _own(trainable(model), settings)
    )
    if recipe.batch_size % (recipe.accumulate * devices):
        raise JdlError(
            f"train: a batch of {recipe.batch_size} cannot be split into {recipe.accumulate} part(s) on each of "
            f"{devices} device(s); choose a batch size that is a multiple of {recipe.accumulate * devices}"
        )
    steps = settings.steps if settings.steps or settings.minutes else recipe.steps
    if settings.optimizer is not None:
        recipe = dataclasses.replace(recipe, rate=lambda *_: 1.0, pace=lambda _: Pace(), follows_validation=False)
    return dataclasses.replace(recipe, steps=steps, augmentation=_augmentation(recipe, settings, dataset, log))


def _augmentation(
    recipe: Recipe, settings: Settings, dataset: Dataset, log: Callable[[str], None]
) -> Augmentation | Augmenter:
    chosen = settings.augmentation or {}
    if isinstance(chosen, Augmentation) or callable(chosen):
        return chosen
    if not isinstance(chosen, Mapping):
        raise JdlError(f"train: augmentation must be a jdl.data.Augmentation, a dict or a function, not {chosen!r}")
    default = recipe.augmentation
    assert isinstance(default, Augmentation)
    if default.flip and not task_of(dataset, dataset.task).can_mirror():
        log("The images are not mirrored, as the data set does not say which keypoints swap (flip_idx)")
        default = dataclasses.replace(default, flip=False)
    return with_changes(default, chosen, "augmentation")


def _fine_tuning(model: Trainable, settings: Settings, images: int, devices: int) -> Recipe:
    accumulate = settings.accumulate or 1
    batch_size = settings.batch_size or accumulate * devices * math.ceil(_BATCH / devices)
    # Adam moves every weight by about the rate, and a wide network's weights are small, so it needs a lower one.
    millions = sum(leaf.size for leaf in jax.tree.leaves(nnx.state(model.model, nnx.Param))) / 1e6
    full = _RATE / math.sqrt(max(millions, 1))
    peak = settings.learning_rate or full

    def pace(familiarity: float) -> Pace:
        factor = 1.0 if settings.learning_rate else _GENTLE**familiarity
        # The statistics of small batches would undo a trained model, but without them a higher rate is unstable.
        is_slow = factor * peak <= full * _GENTLE**_KEEPS_STATISTICS
        return Pace(trained=factor, keeps_statistics=familiarity > _KEEPS_STATISTICS and is_slow)

    def rate(number: int, share: float) -> float:
        warmth = min(max(number / _WARM_UP_STEPS, 10 * share), 1)
        return peak * warmth * (0.01 + 0.99 * (1 + math.cos(math.pi * share * (number - 1) / number)) / 2)

    loss = require_spec("train", model.model).loss
    assert loss is not None
    return Recipe(
        batch_size=batch_size,
        accumulate=accumulate,
        steps=max(_MIN_STEPS, _EPOCHS * images // batch_size),
        augmentation=dataclasses.replace(model.augmentation(Augmentation), least_visible=_MIN_VISIBLE),
        loss=lambda outputs, boxes, labels, size, _, *targets: loss(outputs, boxes, labels, size, *targets),
        optimizer=lambda kernels: optax.chain(optax.scale_by_adam(b2=0.99), _decay(_DECAY, kernels), optax.scale(-1)),
        rate=rate,
        ema_decay=_EMA_DECAY if settings.ema_decay is None else settings.ema_decay,
        pace=pace,
        follows_validation=not settings.learning_rate,
    )


def _own(model: Trainable, settings: Settings) -> Recipe:
    own = model.own_recipe(has_length=bool(settings.steps or settings.minutes))
    factor = settings.learning_rate / own.peak_rate if settings.learning_rate and own.peak_rate else 1

    def rate(number: int, share: float) -> float:
        return factor * float(own.schedule(max(round(share * own.steps), 1) if own.steps else number))

    return Recipe(
        batch_size=settings.batch_size or own.batch_size,
        accumulate=settings.accumulate or (1 if settings.batch_size else own.parts),
        steps=own.steps,
        augmentation=model.augmentation(Augmentation),
        loss=own.loss,
        optimizer=lambda kernels: own.optimizer(lambda strength: _decay(strength, kernels)),
        rate=rate,
        ema_decay=settings.ema_decay or 0.0,
    )


def _decay(strength: float, kernels: jax.Array) -> optax.GradientTransformation:
    return optax.stateless(lambda updates, parameters: updates + strength * kernels * parameters)
