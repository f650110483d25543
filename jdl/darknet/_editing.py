"""Writes a cfg back."""

import typing
from collections.abc import Iterator

from jdl._base.files import PathLike, writing
from jdl.darknet._config import Config
from jdl.darknet._network import Network, require_network
from jdl.darknet._options import fields_by_key
from jdl.darknet._section import Section
from jdl.darknet._syntax import CfgBlock, darknet_spelling


def save_cfg(model: Network, path: PathLike) -> None:
    """Writes the model's cfg atomically, spelt so that Darknet reads it as jdl did.

    The keys for training are kept. Comments and duplicate keys are not.

    Args:
        model: a Darknet network.
        path: the file to write.

    Example:
        >>> jdl.darknet.save_cfg(jdl.load("demo"), tmp_path / "copy.cfg")
        >>> (tmp_path / "copy.cfg").read_text().split()[0]
        '[net]'
    """
    text = cfg_text(require_network("save_cfg", model)._config)
    with writing(path) as file:
        file.write(text.encode())


def cfg_text(config: Config) -> str:
    sections = [("net", config.net, config.net_block), *((it.name, it.section, it.block) for it in config.layers)]
    return "\n".join(f"[{name}]\n{''.join(_lines(section, block))}" for name, section, block in sections)


def _lines(section: Section, block: CfgBlock) -> Iterator[str]:
    fields = fields_by_key(typing.cast(type, type(section)))
    written = set()
    for entry in block.entries:
        key = entry.key.lower()
        if entry.value and key not in written:
            written.add(key)
            value = getattr(section, fields[key][0].name) if key in fields else None
            yield f"{darknet_spelling(key)}={value if isinstance(value, str) else entry.value.removesuffix(',')}\n"
