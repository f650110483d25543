"""A cfg as typed sections, with each layer's sources resolved."""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from jdl._base import checks
from jdl._base.dialects import DIALECTS
from jdl._base.errors import CfgError, JdlError, JdlWarning, quoted, suggestion
from jdl._base.files import PathLike
from jdl.darknet._anchors import mend_anchors
from jdl.darknet._options import read_section
from jdl.darknet._section import Section, absolute
from jdl.darknet._syntax import CfgBlock, Line, read_blocks
from jdl.darknet.sections import ALIASES, BUILT_IN, UNSUPPORTED
from jdl.darknet.sections.net import Net

MAX_SOURCES = 256


class CfgLayer(NamedTuple):
    number: int
    name: str
    section: Section
    sources: tuple[int, ...]
    block: CfgBlock

    def __str__(self) -> str:
        return f"{self.block.line}: layer {self.number} [{self.name}]"


@dataclasses.dataclass(frozen=True)
class Config:
    net: Net
    net_block: CfgBlock
    layers: tuple[CfgLayer, ...]
    dialect: str

    @property
    def path(self) -> str:
        return self.net_block.line.path

    def __repr__(self) -> str:
        return f"<{self.path}: {len(self.layers)} layers, {self.dialect}>"

    def __hash__(self) -> int:
        return hash((self.net_block, len(self.layers)))  # jit hashes this on every call


@contextlib.contextmanager
def blame(where: CfgLayer | Line, kind: type[JdlError] | None = None) -> Iterator[None]:
    """Puts the layer and its line in front of any error."""
    try:
        yield
    except JdlError as error:
        raise (kind or type(error))(f"{where}: {error}") from None


def read_config(
    path: PathLike, dialect: str, custom: Mapping[str, type[Section]] | None = None, text: str | None = None
) -> Config:
    checks.choice("darknet.load", "dialect", dialect, DIALECTS)
    kinds = BUILT_IN | _checked(custom or {})
    blocks = read_blocks(path, text)
    if not blocks:
        raise CfgError(f"{path}: holds no sections")
    return config_of(blocks, dialect, kinds)


def config_of(blocks: Sequence[CfgBlock], dialect: str, kinds: Mapping[str, type[Section]]) -> Config:
    if _canonical_name(blocks[0], kinds) != "net":
        raise blocks[0].line.error(f"the first section must be [net], not [{blocks[0].name}]")
    if len(blocks) == 1:
        raise blocks[0].line.error("no layers follow [net]")
    net = read_section(Net, blocks[0], dialect)
    layers = []
    for index, block in enumerate(blocks[1:]):
        name = _canonical_name(block, kinds)
        if name not in kinds:
            raise block.line.error(_why_unknown(name, kinds))
        section = read_section(kinds[name], block, dialect)
        with blame(next((entry.line for entry in block.entries if entry.key in ("layers", "from")), block.line)):
            if len(section.sources()) > MAX_SOURCES:
                raise CfgError(f"{len(section.sources())} sources are over the limit of {MAX_SOURCES}")
            sources = tuple(absolute(source, index, "source") for source in section.sources())
        layers.append(CfgLayer(index, name, section, sources, block))
    for index, values in mend_anchors([layer.section for layer in layers], blocks[1:]).items():
        block = layers[index].block.with_values(values)
        with warnings.catch_warnings(action="ignore", category=JdlWarning):  # they have just been given
            section = read_section(type(layers[index].section), block, dialect)
        layers[index] = layers[index]._replace(section=section, block=block)
    return Config(net, blocks[0], tuple(layers), dialect)


def edited(config: Config, changes: Mapping[int, Mapping[str, str | None]]) -> Config:
    """Sets keys of layers by index, -1 being [net]. None deletes a key. Errors name the lines of the old file."""
    blocks = {-1: config.net_block} | {layer.number: layer.block for layer in config.layers}
    for index, values in changes.items():
        if index not in blocks:
            raise CfgError(f"{config.path}: has no layer {index}")
        blocks[index] = blocks[index].with_values(values)
    kinds = {layer.name: type(layer.section) for layer in config.layers}
    with warnings.catch_warnings(action="ignore", category=JdlWarning):  # they were given when the file was read
        return config_of(list(blocks.values()), config.dialect, kinds)


def _checked(custom: Mapping[str, type[Section]]) -> dict[str, type[Section]]:
    for name, kind in custom.items():
        if not (isinstance(kind, type) and issubclass(kind, Section) and "__dataclass_fields__" in vars(kind)):
            raise JdlError(
                f"darknet.load: layers[{name!r}] must be a subclass of jdl.darknet.Section, "
                f"decorated with @dataclasses.dataclass(frozen=True), not {kind!r}"
            )
    return dict(custom)


def _canonical_name(block: CfgBlock, kinds: Mapping[str, type[Section]]) -> str:
    if block.name in kinds:
        return block.name
    names = ALIASES | {name: name for name in ("net", *kinds)}
    spelling = next((name for name in names if name.lower() == block.name.lower()), block.name)
    if spelling != block.name:
        block.line.warn(f"Darknet would not know [{block.name}]; jdl reads [{spelling}]")
    return names.get(spelling, spelling)


def _why_unknown(name: str, kinds: Mapping[str, type[Section]]) -> str:
    if name == "net":
        return "[net] may only be the first section"
    if name.lower() in UNSUPPORTED:
        return f"jdl does not support [{name}]; pass your own version of it in layers="
    return f"unknown section {quoted(f'[{name}]')} (your own go in layers=); {suggestion(name, kinds)}"
