"""Writes a Darknet cfg, and random weights for it, from calls that read like a forward pass."""

import dataclasses
import math
import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np


@dataclasses.dataclass
class Filters:
    count: int
    terms: int  # the number of products that each filter sums
    normalised: bool
    gain: float  # chosen so that the maps of a deep network neither vanish nor grow


class Cfg:
    def __init__(self, size: int) -> None:
        self.sections: list[tuple[str, dict[str, object]]] = [("net", {"width": size, "height": size, "channels": 3})]
        self.filters: list[Filters] = []
        self.input = Map(self, -1, 3)

    def add(self, kind: str, channels: int, **options: object) -> "Map":
        self.sections.append((kind, options))
        return Map(self, len(self.sections) - 2, channels)

    def text(self) -> str:
        return "\n".join(
            f"[{kind}]\n" + "".join(f"{key}={value}\n" for key, value in options.items())
            for kind, options in self.sections
        )

    def weights(self) -> Iterator[bytes]:
        """Yields the weights file in pieces. It is the same every time."""
        generator = np.random.default_rng(0)

        def uniform(count: int, middle: float, width: float) -> bytes:
            return (generator.random(count, np.float32) * width + (middle - width / 2)).astype("<f4").tobytes()

        yield struct.pack("<iiiq", 0, 2, 0, 0)
        for filters in self.filters:
            middles = (0, 1, 0, 1) if filters.normalised else (0,)  # for the bias, scale, mean and variance
            yield from (uniform(filters.count, middle, 0.2) for middle in middles)
            yield uniform(filters.count * filters.terms, 0, filters.gain * math.sqrt(12 / filters.terms))


class Map(NamedTuple):
    """A layer's output."""

    cfg: Cfg
    layer: int
    channels: int

    def then(self, kind: str, channels: int | None = None, **options: object) -> "Map":
        """Adds a layer that reads this map, after a route to it if it is not the latest."""
        if self.layer != len(self.cfg.sections) - 2:
            concat(self)
        return self.cfg.add(kind, channels or self.channels, **options)


def conv(
    x: Map,
    filters: int,
    size: int = 1,
    stride: int = 1,
    activation: str = "leaky",
    groups: int = 1,
    normalised: bool = True,
) -> Map:
    gain = 1 if activation == "linear" else 1.35
    x.cfg.filters.append(Filters(filters, size * size * x.channels // groups, normalised, gain))
    options = {"filters": filters, "size": size, "stride": stride, "pad": 1, "groups": groups}
    return x.then("convolutional", filters, batch_normalize=int(normalised), **options, activation=activation)


def shortcut(x: Map, branch: Map) -> Map:
    """Adds x to a branch that ends in the latest convolution."""
    x.cfg.filters[-1].gain /= 3
    return branch.then("shortcut", None, **{"from": x.layer}, activation="linear")


def concat(*maps: Map) -> Map:
    return maps[0].cfg.add("route", sum(x.channels for x in maps), layers=",".join(str(x.layer) for x in maps))


def second_half(x: Map) -> Map:
    return x.cfg.add("route", x.channels // 2, layers=x.layer, groups=2, group_id=1)


def max_pool(x: Map, size: int = 2, stride: int = 2) -> Map:
    return x.then("maxpool", size=size, stride=stride)


def upsample(x: Map) -> Map:
    return x.then("upsample", stride=2)


def reorg(x: Map) -> Map:
    return x.then("reorg", 4 * x.channels, stride=2)


def head(x: Map, kind: str = "yolo", anchors: int = 3) -> None:
    """Adds a head for 80 classes. The anchors are arbitrary: they change no shape and no timing."""
    sizes = ",".join(str(4 * (index + 1)) for index in range(2 * anchors))
    options = {"softmax": 1} if kind == "region" else {}
    raw = conv(x, 85 * anchors, activation="linear", normalised=False)
    raw.then(kind, None, classes=80, num=anchors, anchors=sizes, **options)
