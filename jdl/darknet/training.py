"""How a Darknet network trains: its cfg's loss, schedule and optimiser, for jdl's trainer and for any optax loop."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jdl import ops
from jdl._base.errors import CfgError, JdlError, warn
from jdl._modules.trainable import Loss, OwnRecipe, Refit, Trainable, kernels
from jdl.darknet._config import Config, blame
from jdl.darknet._editing import save_cfg
from jdl.darknet._loss import heads_loss
from jdl.darknet._network import Network, require_network
from jdl.darknet._refitting import fresh_heads, refitted
from jdl.darknet._training_keys import (
    HeadAugmentationKeys,
    NetAugmentationKeys,
    OptimiserKeys,
    read_keys,
    trainable_heads,
    unfollowed_keys,
)
from jdl.darknet._weights import save_weights

T = TypeVar("T")


def darknet_loss(model: Network, **changes: object) -> Loss:
    """The loss of all the model's heads, as their sections in the cfg describe it.

    Args:
        model: a Darknet network.
        changes: fields of `jdl.ops.YoloOptions` or `RegionOptions`, to set in each head that has them.

    Returns:
        A pure function `loss(model(x), boxes, labels, (height, width), seen=12800)`. Its arguments are those of
        `jdl.ops.yolo_loss` and `region_loss`. It gives the terms "box", "objectness" and "classes" as means over
        the batch, which is the scale that the cfg's learning rate expects. Train on their sum. The loss in the
        model's `detector_spec` is this one with the changes that suit fine-tuning.

    The gradient is Darknet's `delta`. For the IoU losses that is tens of times the true derivative, which a cfg's
    `iou_normalizer=0.07` makes up for. For the true one, pass `exact_box_gradient=True, iou_normalizer=3.0`.

    Example:
        >>> model = jdl.load("demo")
        >>> loss = jdl.training.darknet_loss(model)
        >>> x, boxes, labels = jnp.zeros((1, 16, 32, 3)), jnp.zeros((1, 1, 4)), jnp.array([[-1]])  # no objects
        >>> terms = jax.jit(lambda x: loss(model(x), boxes, labels, (16, 32)))(x)
        >>> print(terms["box"], terms["classes"], terms["objectness"] > 0)
        0.0 0.0 True
    """
    config = require_network("darknet_loss", model)._config
    if unknown := changes.keys() - _fields(ops.YoloOptions) - _fields(ops.RegionOptions):
        raise JdlError(f"darknet_loss: {min(unknown)!r} is no field of YoloOptions or RegionOptions")
    return heads_loss(config, changes)


def darknet_schedule(model: Network) -> optax.Schedule:
    """The cfg's learning rate at Darknet's iteration i. The first update is iteration 1.

    Args:
        model: a Darknet network.

    Example:
        >>> schedule = jdl.training.darknet_schedule(jdl.load("demo"))
        >>> print(f"{schedule(1):.4f}")
        0.0010
    """
    config = require_network("darknet_schedule", model)._config
    keys = optimiser_keys(config)
    line = config.net_block.line
    if keys.policy == "steps" and not 0 < len(keys.steps) <= len(keys.scales):
        raise line.error("policy=steps needs steps=, and a number in scales= for each of them")
    if not keys.max_batches and (keys.policy == "poly" or (keys.policy == "sgdr" and not keys.sgdr_cycle)):
        raise line.error(f"policy={keys.policy} needs max_batches=")

    def schedule(iteration: jax.typing.ArrayLike) -> jax.Array:
        i = jnp.asarray(iteration, jnp.float32)
        warming = keys.learning_rate * (i / max(keys.burn_in, 1)) ** keys.power
        return jnp.where(i < keys.burn_in, warming, _rate(keys, i))

    return schedule


def _rate(keys: OptimiserKeys, i: jax.Array) -> jax.Array | float:
    rate = keys.learning_rate
    match keys.policy:
        case "steps":  # Darknet stops at the first step that has not come
            reached = np.maximum.accumulate(keys.steps) <= i
            return rate * jnp.where(reached, np.array(keys.scales[: len(keys.steps)]), 1).prod()
        case "step":
            return rate * keys.scale ** jnp.floor(i / keys.step)
        case "exp":
            return rate * keys.gamma**i
        case "poly":
            return rate * jnp.maximum(1 - i / keys.max_batches, 0) ** keys.power
        case "sigmoid":
            return rate * jax.nn.sigmoid(keys.gamma * (keys.step - i))
        case "sgdr":
            start, cycle = jax.lax.while_loop(
                lambda span: span[0] + span[1] < i,
                lambda span: (span[0] + span[1], span[1] * keys.sgdr_mult),
                (jnp.float32(0), jnp.float32(keys.sgdr_cycle or keys.max_batches)),
            )
            lowest = keys.learning_rate_min
            return lowest + (rate - lowest) * (1 + jnp.cos(jnp.pi * (i - start) / cycle)) / 2
    return rate


def darknet_optimizer(model: Network) -> optax.GradientTransformation:
    """Darknet's SGD, with the cfg's momentum, its decay of kernels, and `darknet_schedule`.

    Args:
        model: a Darknet network.

    Example:
        >>> model = jdl.load("demo")
        >>> optimizer = nnx.Optimizer(model, jdl.training.darknet_optimizer(model), wrt=nnx.Param)
    """
    keys = optimiser_keys(require_network("darknet_optimizer", model)._config)
    schedule = darknet_schedule(model)
    return _sgd(keys, lambda count: schedule(count + 1), functools.partial(optax.add_decayed_weights, mask=kernels))


def _sgd(
    keys: OptimiserKeys, rate: optax.ScalarOrSchedule, decay: Callable[[float], optax.GradientTransformation]
) -> optax.GradientTransformation:
    return optax.chain(decay(keys.decay), optax.sgd(rate, keys.momentum))


class TrainableNetwork(Trainable):
    model: Network

    def classes(self) -> int:
        counts = {head.classes for head in trainable_heads(self.model._config).values()}
        return 0 if fresh_heads(self.model) or len(counts) > 1 else counts.pop()

    def refitted(self, refit: Refit) -> Network:
        return refitted(self.model, refit)

    def augmentation(self, make: Callable[..., T]) -> T:
        """Darknet reads [net] and the last head."""
        config = self.model._config
        *_, last = trainable_heads(config)
        net = read_keys(NetAugmentationKeys, config.net_block, config.dialect)
        head = read_keys(HeadAugmentationKeys, last.block, config.dialect)
        with blame(config.net_block.line, CfgError):
            return make(**dataclasses.asdict(net), **dataclasses.asdict(head))

    def own_recipe(self, has_length: bool) -> OwnRecipe:
        config = self.model._config
        schedule = jax.jit(darknet_schedule(self.model))
        keys = optimiser_keys(config)
        if not (keys.max_batches or has_length):
            raise config.net_block.line.error("[net] has no max_batches; give it one, or give steps or minutes")
        if unfollowed := unfollowed_keys(config):
            warn(config.path, f"jdl trains without {', '.join(unfollowed)}")
        lengths = keys.batch, keys.subdivisions, keys.max_batches
        return OwnRecipe(
            *lengths, keys.learning_rate, schedule, darknet_loss(self.model), functools.partial(_sgd, keys, 1)
        )

    def anchors(self) -> dict[str, str]:
        """As the cfg spells them, by layer."""
        layers = self.model._config.layers
        return {
            str(each.number): entry.value for each in layers for entry in each.block.entries if entry.key == "anchors"
        }

    def structure(self) -> dict[str, object]:
        return {"cfg": [sorted(entry[:2] for entry in layer.block.entries) for layer in self.model._config.layers]}

    def facts(self) -> dict[str, object]:
        return {"dialect": self.model._config.dialect}

    def write(self, folder: Path, stem: str, images_seen: int) -> None:
        self.model._header = self.model._header._replace(seen=images_seen)
        save_cfg(self.model, folder / "best.cfg")
        save_weights(self.model, folder / f"{stem}.weights")


def optimiser_keys(config: Config) -> OptimiserKeys:
    return read_keys(OptimiserKeys, config.net_block, config.dialect)


def _fields(options: type) -> set[str]:
    return {field.name for field in dataclasses.fields(options)}
