"""The two ways to train: jdl's for fine-tuning, and the cfg's."""

import dataclasses
import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import optax
from flax import nnx

from jdl._base.errors import CfgError, JdlError, JdlWarning
from jdl.darknet import Network
from jdl.darknet._config import blame
from jdl.darknet._training_keys import (
    HeadAugmentationKeys,
    NetAugmentationKeys,
    read_keys,
    trainable_heads,
    unfollowed_keys,
)
from jdl.data import Augmentation
from jdl.training._darknet import Loss, darknet_loss, darknet_schedule, optimiser_keys
from jdl.training._settings import Settings, with_changes

_BATCH, _EPOCHS, _LEAST_STEPS, _WARM_UP_STEPS = 8, 100, 1000, 100
_RATE, _DECAY, _MOST_AVERAGED = 2e-3, 0.05, 0.999
_LEAST_VISIBLE = 0.4  # people seldom label an object that is mostly out of the picture
_WITHOUT_CFG = Augmentation(jitter=0.2, flip=True, hue=0.05, saturation=1.5, exposure=1.5)
_YOLO_LOSS = {
    "iou_loss": "ciou",
    "exact_box_gradient": True,
    "iou_normalizer": 3.0,
    "iou_objectness": True,
    "obj_normalizer": 1.0,
    "objectness_smooth": False,
    "ignore_thresh": 0.7,
    "dialect": "alexeyab",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    batch_size: int
    accumulate: int
    steps: int | None
    augmentation: Augmentation
    loss: Loss  # of (outputs, boxes, labels, size, seen)
    # For a rate of 1, and the parameters as one vector. It is given a like vector that is true at the kernels.
    optimizer: Callable[[jax.Array], optax.GradientTransformation]
    rate: Callable[[int, float], float]  # of the update's number from 1, and the share of the run done after it
    averaging: Callable[[int], float]  # how much of the old average that update keeps


def recipe_for(model: Any, settings: Settings, pictures: int, devices: int) -> Recipe:
    recipe = (_fine_tuning if settings.recipe == "finetune" else _darknets)(model, settings, pictures, devices)
    if recipe.batch_size % (recipe.accumulate * devices):
        raise JdlError(
            f"train: a batch of {recipe.batch_size} cannot be split into {recipe.accumulate} part(s) on each of "
            f"{devices} device(s); choose a batch size that is a multiple of {recipe.accumulate * devices}"
        )
    augmentation = settings.augmentation or recipe.augmentation
    if isinstance(augmentation, Mapping):
        augmentation = with_changes(recipe.augmentation, augmentation, "augmentation")
    if not isinstance(augmentation, Augmentation):
        raise JdlError(f"train: augmentation must be a jdl.data.Augmentation or a dict, not {augmentation!r}")
    steps = settings.steps if settings.steps or settings.minutes else recipe.steps
    rate = recipe.rate if settings.optimizer is None else lambda *_: 1.0
    return dataclasses.replace(recipe, steps=steps, augmentation=augmentation, rate=rate)


def _fine_tuning(model: Any, settings: Settings, pictures: int, devices: int) -> Recipe:
    accumulate = settings.accumulate or 1
    batch_size = settings.batch_size or accumulate * devices * math.ceil(_BATCH / devices)
    # Adam's steps have one size for all weights, and those of a wide network are small.
    millions = sum(leaf.size for leaf in jax.tree.leaves(nnx.state(model, nnx.Param))) / 1e6
    peak = settings.learning_rate or _RATE / math.sqrt(max(millions, 1))

    def rate(number: int, share: float) -> float:
        warmth = min(max(number / _WARM_UP_STEPS, 10 * share), 1)
        return peak * warmth * (0.01 + 0.99 * (1 + math.cos(math.pi * share * (number - 1) / number)) / 2)

    is_darknet = isinstance(model, Network)
    loss = darknet_loss(model, **_YOLO_LOSS) if is_darknet else model.detector_spec.loss
    augmentation = _cfg_augmentation(model) if is_darknet else _WITHOUT_CFG
    return Recipe(
        batch_size=batch_size,
        accumulate=accumulate,
        steps=max(_LEAST_STEPS, _EPOCHS * pictures // batch_size),
        augmentation=dataclasses.replace(augmentation, least_visible=_LEAST_VISIBLE),
        loss=lambda outputs, boxes, labels, size, _: loss(outputs, boxes, labels, size),
        optimizer=lambda kernels: optax.chain(optax.scale_by_adam(b2=0.99), _decay(_DECAY, kernels), optax.scale(-1)),
        rate=rate,
        averaging=lambda number: min((number - 1) / (number + 9), _MOST_AVERAGED),
    )


def _darknets(model: Network, settings: Settings, pictures: int, devices: int) -> Recipe:
    config, schedule = model._config, jax.jit(darknet_schedule(model))
    keys = optimiser_keys(config)
    if not (keys.max_batches or settings.steps or settings.minutes):
        raise config.net_block.line.error("[net] has no max_batches; give it one, or give steps or minutes")
    if unfollowed := unfollowed_keys(config):
        warnings.warn(f"{config.path}: jdl trains without {', '.join(unfollowed)}", JdlWarning, stacklevel=1)
    factor = settings.learning_rate / keys.learning_rate if settings.learning_rate and keys.learning_rate else 1

    def rate(number: int, share: float) -> float:
        iteration = max(round(share * keys.max_batches), 1) if keys.max_batches else number
        return factor * float(schedule(iteration))

    return Recipe(
        batch_size=settings.batch_size or keys.batch,
        accumulate=settings.accumulate or (1 if settings.batch_size else keys.subdivisions),
        steps=keys.max_batches,
        augmentation=_cfg_augmentation(model),
        loss=darknet_loss(model),
        optimizer=lambda kernels: optax.chain(_decay(keys.decay, kernels), optax.sgd(1, keys.momentum)),
        rate=rate,
        averaging=lambda _: 0.0,
    )


def _decay(strength: float, kernels: jax.Array) -> optax.GradientTransformation:
    return optax.stateless(lambda updates, parameters: updates + strength * kernels * parameters)


def _cfg_augmentation(model: Network) -> Augmentation:
    """Darknet reads [net] and the last head."""
    config = model._config
    net = read_keys(NetAugmentationKeys, config.net_block, config.dialect)
    head = read_keys(HeadAugmentationKeys, trainable_heads(config)[-1].block, config.dialect)
    with blame(config.net_block.line, CfgError):
        return Augmentation(**dataclasses.asdict(net), **dataclasses.asdict(head))
