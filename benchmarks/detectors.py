"""Six well-known detectors, layer for layer as their authors published them, with random weights."""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from cfg_writer import Cfg, Map, concat, conv, head, max_pool, reorg, second_half, shortcut, upsample

import jdl


def alternate(x: Map, count: int, narrow: int, first: int = 1) -> Map:
    """Alternates 1x1 convolutions to `narrow` channels with 3x3 ones to twice as many."""
    for index in range(count):
        x = conv(x, narrow) if (index % 2 == 0) == (first == 1) else conv(x, 2 * narrow, 3)
    return x


def pyramid(x: Map, *windows: int) -> Map:
    return concat(*[max_pool(x, size, 1) for size in windows][::-1], x)


def yolov2(x: Map) -> None:
    for count, narrow in [(1, 16), (1, 32), (3, 64), (3, 128), (5, 256)]:
        fine = alternate(x, count, narrow, first=3)
        x = max_pool(fine)
    x = conv(conv(alternate(x, 5, 512, first=3), 1024, 3), 1024, 3)
    head(conv(concat(reorg(conv(fine, 64)), x), 1024, 3), "region", 5)


def tiny_heads(x: Map, fine: Map) -> None:
    x = conv(x, 256)
    head(conv(x, 512, 3))
    head(conv(concat(upsample(conv(x, 128)), fine), 256, 3))


def yolov3_tiny(x: Map) -> None:
    for filters in (16, 32, 64, 128, 256):
        fine = conv(x, filters, 3)
        x = max_pool(fine)
    tiny_heads(conv(max_pool(conv(x, 512, 3), 2, 1), 1024, 3), fine)


def yolov4_tiny(x: Map) -> None:
    x = conv(conv(x, 32, 3, 2), 64, 3, 2)
    for half in (32, 64, 128):
        x = conv(x, 2 * half, 3)
        inner = conv(second_half(x), half, 3)
        fine = conv(concat(conv(inner, half, 3), inner), 2 * half)
        x = max_pool(concat(x, fine))
    tiny_heads(conv(x, 512, 3), fine)


STAGES = [(32, 1), (64, 2), (128, 8), (256, 8), (512, 4)]  # Darknet-53: half the channels, and the block count


def yolov3(x: Map) -> None:
    x = conv(x, 32, 3)
    stages = []
    for half, blocks in STAGES:
        x = conv(x, 2 * half, 3, 2)
        for _ in range(blocks):
            x = shortcut(x, alternate(x, 2, half))
        stages.append(x)
    for narrow, fine in [(512, None), (256, stages[3]), (128, stages[2])]:
        x = alternate(x if fine is None else concat(upsample(conv(x, narrow)), fine), 5, narrow)
        head(conv(x, 2 * narrow, 3))


def yolov4(x: Map) -> None:
    mish = functools.partial(conv, activation="mish")
    x = mish(x, 32, 3)
    stages = []
    for half, blocks in STAGES:
        x = mish(x, 2 * half, 3, 2)
        width = max(half, 64)
        bypass = mish(x, width)
        x = mish(x, width)
        for _ in range(blocks):
            x = shortcut(x, mish(mish(x, half), width, 3))
        x = mish(concat(mish(x, width), bypass), 2 * half)
        stages.append(x)
    levels = [alternate(pyramid(alternate(x, 3, 512), 5, 9, 13), 3, 512)]
    for narrow, fine in [(256, stages[3]), (128, stages[2])]:
        coarse = upsample(conv(levels[-1], narrow))
        levels.append(alternate(concat(conv(fine, narrow), coarse), 5, narrow))
    x = levels.pop()
    head(conv(x, 256, 3))
    for narrow in (256, 512):
        x = alternate(concat(conv(x, narrow, 3, 2), levels.pop()), 5, narrow)
        head(conv(x, 2 * narrow, 3))


def yolo_fastest(x: Map) -> None:
    def separable(x: Map, filters: int, size: int, stride: int = 1) -> Map:
        return conv(conv(x, x.channels, size, stride, groups=x.channels), filters, activation="linear")

    x = conv(x, 8, 3, 2)
    wide = 8
    stages = []
    for stride, narrow, inner, blocks in [
        (1, 4, 8, 1), (2, 8, 32, 2), (2, 8, 48, 2), (1, 16, 96, 4), (2, 24, 136, 4), (2, 48, 224, 5)
    ]:  # fmt: skip
        x = separable(conv(x, wide), narrow, 3, stride)
        for _ in range(blocks):
            x = shortcut(x, separable(conv(x, inner), narrow, 3).then("dropout", probability=0.15))
        wide = max(inner, 24)
        stages.append(x)
    coarse = conv(pyramid(x, 3, 5, 9), 96)
    head(separable(separable(coarse, 96, 5), 96, 5))
    head(separable(separable(concat(upsample(coarse), stages[-2]), 120, 5), 120, 5))


class Detector(NamedTuple):
    describe: Callable[[Map], None]
    size: int  # the side of its usual input

    def write(self, folder: Path) -> tuple[Path, Path]:
        """Writes net.cfg and net.weights, and returns their paths."""
        cfg = Cfg(self.size)
        paths = (folder / "net.cfg", folder / "net.weights")
        self.describe(cfg.input)
        paths[0].write_text(cfg.text(), "utf-8")
        with paths[1].open("wb") as file:
            file.writelines(cfg.weights())
        return paths

    def load(self) -> jdl.darknet.Network:
        with tempfile.TemporaryDirectory() as folder:
            return jdl.darknet.load(*self.write(Path(folder)))


DETECTORS = {
    "yolo-fastest-1.1": Detector(yolo_fastest, 320),
    "yolov4-tiny": Detector(yolov4_tiny, 416),
    "yolov3-tiny": Detector(yolov3_tiny, 416),
    "yolov2": Detector(yolov2, 416),
    "yolov3": Detector(yolov3, 416),
    "yolov4": Detector(yolov4, 416),
}
