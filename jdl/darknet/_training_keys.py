"""The keys that only training reads. They are read when it starts, so a fault in one never stops inference."""

import dataclasses
from collections.abc import Collection
from typing import Literal, TypeVar, cast

import numpy as np

from jdl import ops
from jdl.darknet._config import CfgLayer, Config
from jdl.darknet._options import fields_by_key, read_section
from jdl.darknet._section import Section, key
from jdl.darknet._syntax import CfgBlock
from jdl.darknet.sections.heads import Head, Region, YoloSection

S = TypeVar("S", bound=Section)


@dataclasses.dataclass(frozen=True)
class OptimiserKeys(Section):
    batch: int = key(1, minimum=1)
    subdivisions: int = key(1, minimum=1)
    max_batches: int = key(0, minimum=0)
    learning_rate: float = key(0.001, minimum=0)
    momentum: float = key(0.9, minimum=0)
    decay: float = key(0.0001, minimum=0)
    policy: Literal["constant", "steps", "step", "exp", "poly", "sigmoid", "sgdr"] = "constant"
    burn_in: int = key(0, minimum=0)
    power: float = 4.0
    steps: tuple[int, ...] = ()
    scales: tuple[float, ...] = ()
    step: int = key(1, minimum=1)
    scale: float = 1.0
    gamma: float = 1.0
    learning_rate_min: float = 1e-5
    sgdr_cycle: int | None = key(None, minimum=1)
    sgdr_mult: int = key(2, minimum=1)


@dataclasses.dataclass(frozen=True)
class NetAugmentationKeys(Section):
    flip: bool = True
    hue: float = key(0.0, minimum=0)
    saturation: float = 1.0
    exposure: float = 1.0
    mosaic: bool = False
    mixup: bool = False


@dataclasses.dataclass(frozen=True)
class HeadAugmentationKeys(Section):
    jitter: float = key(0.2, minimum=0)
    resize: float = 1.0


@dataclasses.dataclass(frozen=True)
class YoloKeys(ops.YoloOptions, Section):
    pass


@dataclasses.dataclass(frozen=True)
class RegionKeys(ops.RegionOptions, Section):
    pass


def read_keys(kind: type[S], block: CfgBlock, dialect: str) -> S:
    wanted = fields_by_key(cast(type, kind))
    entries = tuple(entry for entry in block.entries if entry.key.lower() in wanted)
    return read_section(kind, block._replace(entries=entries), dialect)


def trainable_heads(config: Config) -> dict[CfgLayer, YoloSection | Region]:
    heads = {}
    for layer in config.layers:
        if isinstance(layer.section, YoloSection | Region):
            heads[layer] = layer.section
        elif isinstance(layer.section, Head):
            raise layer.block.line.error(f"jdl trains [yolo] and [region] heads, not [{layer.name}]")
    if not heads:
        raise config.net_block.line.error("there is no [yolo] or [region] head to train")
    return heads


# Keys that change Darknet's training and that jdl does not follow, each with the value that turns it off.
_NET: dict[str, object] = {"adam": 0, "ema_alpha": 0, "blur": 0, "gaussian_noise": 0, "cutmix": 0, "adversarial_lr": 0}
_FREEZING = ("stopbackward", "onlyforward", "dont_update", "train_only_bn", "burnin_update")
_LAYER: dict[str, object] = {
    "random": 0,
    "truth_thresh": 1,
    "iou_thresh_kind": "iou",
    "learning_rate": 1,
    "classfix": 0,
}
_LAYER |= dict.fromkeys(_FREEZING, 0)


def unfollowed_keys(config: Config) -> Collection[str]:
    """Lists the keys that training ignores. Raises for those that freeze a layer, or change the rate or optimiser."""
    found = dict.fromkeys("[dropout]" for layer in config.layers if layer.name == "dropout")
    for block, off in [(config.net_block, _NET), *((layer.block, _LAYER) for layer in config.layers)]:
        for entry in block.entries:
            name = entry.key.lower()
            if name not in off or entry.value in ("", str(off[name]), f"{off[name]}.0"):
                continue
            if name in ("adam", "learning_rate", *_FREEZING):
                cure = "pass optimizer=optax.adam(...)" if name == "adam" else "hold layers still with --freeze"
                raise entry.line.error(
                    f"jdl's Darknet recipe cannot follow {name}={entry.value}; delete it, and {cure}"
                )
            found[f"{name}={entry.value}"] = None
    return found


def all_anchors(head: YoloSection | Region) -> np.ndarray:
    """[num, 2]. Those that the cfg leaves out are 0.5, as in Darknet."""
    given = np.array(head.anchors or (), np.float32)
    return np.pad(given, (0, 2 * head.num - len(given)), constant_values=0.5).reshape(-1, 2)
