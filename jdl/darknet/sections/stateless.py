"""The base of the sections that have no weights."""

import dataclasses

import jax
from flax import nnx

from jdl.darknet._section import Section, Site


@dataclasses.dataclass(frozen=True)
class Stateless(Section):
    def check(self, site: Site) -> None:
        """Raises CfgError for keys that do not suit each other or the inputs."""

    def apply(self, inputs: tuple[jax.Array, ...], dialect: str) -> jax.Array:
        raise NotImplementedError

    def build(self, site: Site, rngs: nnx.Rngs) -> nnx.Module:
        self.check(site)
        return StatelessLayer(self, site.dialect)


class StatelessLayer(nnx.Module):
    def __init__(self, section: Stateless, dialect: str) -> None:
        self.section = section
        self.dialect = dialect

    def __call__(self, *inputs: jax.Array) -> jax.Array:
        return self.section.apply(inputs, self.dialect)
