"""The sections that keep their input's shape."""

import dataclasses
import math

import jax
from flax import nnx

from jdl import nn, ops
from jdl._base.errors import CfgError, ShapeError
from jdl.darknet._section import LINEAR, ActivationName, Section, Site, Weight, key, keys
from jdl.darknet.sections.convolutional import batch_norm_for, norm_weights
from jdl.darknet.sections.stateless import Stateless


@dataclasses.dataclass(frozen=True)
class Identity(Stateless):
    """[empty], [cost] and [dropout]. Dropout drops nothing in training mode either."""

    ignored_keys = Section.ignored_keys | keys(
        "probability dropblock dropblock_size_rel dropblock_size_abs type scale ratio noobj thresh"
    )

    def apply(self, inputs: tuple[jax.Array, ...], dialect: str) -> jax.Array:
        return inputs[0]


@dataclasses.dataclass(frozen=True)
class Contrastive(Identity):
    ignored_keys = Section.ignored_keys | keys(
        "classes temperature yolo_layer cls_normalizer max_delta contrastive_neg_max steps"
    )

    def refusal(self) -> str:
        return "jdl does not run [contrastive], which only trains embeddings for tracking"


@dataclasses.dataclass(frozen=True)
class Activation(Stateless):
    activation: ActivationName = LINEAR

    def apply(self, inputs: tuple[jax.Array, ...], dialect: str) -> jax.Array:
        return ops.activate(inputs[0], self.activation)


@dataclasses.dataclass(frozen=True)
class BatchNormSection(Section):
    def build(self, site: Site, rngs: nnx.Rngs) -> nn.BatchNorm:
        return batch_norm_for(site, site.channels, use_bias=site.dialect == "alexeyab")

    def weights(self, module: nn.BatchNorm) -> list[Weight]:
        return ([] if module.bias is None else [Weight("bias", module.bias)]) + norm_weights(module)


@dataclasses.dataclass(frozen=True)
class SoftmaxSection(Stateless):
    """Over equal runs of the whole C, H, W buffer, and not pixel by pixel."""

    groups: int = key(1, minimum=1)
    temperature: float = 1.0
    tree: str | None = None

    ignored_keys = Section.ignored_keys | keys("spatial noloss")

    def check(self, site: Site) -> None:
        if self.temperature <= 0:
            raise CfgError(f"temperature must be above 0, not {self.temperature}")

    def apply(self, inputs: tuple[jax.Array, ...], dialect: str) -> jax.Array:
        planes = inputs[0].transpose(0, 3, 1, 2)
        size = math.prod(planes.shape[1:])
        if size % self.groups:
            raise ShapeError(f"groups={self.groups} does not divide its {size} inputs")
        runs = jax.nn.softmax(planes.reshape(planes.shape[0], self.groups, size // self.groups) / self.temperature)
        return runs.reshape(planes.shape).transpose(0, 2, 3, 1)

    def refusal(self) -> str | None:
        return self.tree and "jdl does not run a softmax over a tree= of classes"
