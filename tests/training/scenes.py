"""A task and a network small enough to be learnt in seconds: red and blue rectangles on noise."""

import numpy as np
from flax import nnx
from PIL import Image

import jdl

NAMES = ["red", "blue"]
BLOCK = "[convolutional]\nbatch_normalize=1\nfilters={}\nsize=3\nstride={}\npad=1\nactivation=leaky\n"
NET = "[net]\nwidth=48\nheight=32\nchannels=3\nmosaic=1\nexposure=1.2\n"
NET += "batch=8\nlearning_rate=.002\ndecay=.05\nburn_in=2\nmax_batches=4\n"
BODY = BLOCK.format(8, 2) + BLOCK.format(16, 4) + BLOCK.format(16, 1)
LAST = "[convolutional]\nfilters=16\nsize=1\nactivation=linear\n"
YOLO = "[yolo]\nclasses=3\nnum=2\nanchors=8,8,16,12\n"
REGION = "[region]\nclasses=3\nnum=2\nanchors=1,1,2,1.5\nsoftmax=1\nbias_match=1\nobject_scale=5\ncoords=4\n"


class TinySsd(nnx.Module):
    def __init__(self, classes):
        rngs = nnx.Rngs(0)
        blocks = jdl.nn.ConvBlock(3, 8, 3, strides=2, rngs=rngs), jdl.nn.ConvBlock(8, 16, 3, strides=4, rngs=rngs)
        self.body = nnx.Sequential(*blocks, nnx.Dropout(0.05, rngs=rngs))
        self.head = jdl.ssd.MultiBoxHead([16], [1], classes, rngs=rngs)
        priors = jdl.ssd.prior_boxes((32, 48), [jdl.ssd.PriorMap((4, 6), [12])])
        self.detector_spec = jdl.ssd.detector_spec((32, 48, 3), priors, mean=(0.5, 0.4, 0.3), std=0.25)

    def __call__(self, x):
        return self.head([self.body(x)])


class Tiny(nnx.Module):
    """An anchor-free detector. `run(block, x)` applies its last block."""

    def __init__(self, run=lambda block, x: block(x), classes=3):
        rngs = nnx.Rngs(0)
        self.stem = jdl.nn.ConvBlock(3, 4, 3, strides=8, rngs=rngs)
        self.block, self.run = jdl.nn.ConvBlock(4, 4, 3, rngs=rngs), run
        self.head = jdl.nn.DecoupledHead([4], classes, bins=2, rngs=rngs)
        self.detector_spec = jdl.yolo.detector_spec((32, 48, 3), strides=(8,))

    def __call__(self, x):
        return self.head([self.run(self.block, self.stem(x))])


def write_cfg(folder, head=YOLO, net=NET):
    (folder / "net.cfg").write_text(net + BODY + LAST + head)
    return folder / "net.cfg"


def scenes(count, seed=0):
    random, examples = np.random.default_rng(seed), []
    for _ in range(count):
        pixels, boxes, labels = random.integers(90, 150, (64, 96, 3), np.uint8), [], random.integers(0, 2, 2)
        for left, label in zip((0, 48), labels, strict=True):
            (width, height), x, y = random.integers(18, 32, 2), left + random.integers(16), random.integers(32)
            pixels[y : y + height, x : x + width] = [(230, 30, 30), (30, 30, 230)][label]
            boxes.append(np.array([x, y, x + width, y + height]) / (96, 64, 96, 64))
        examples.append(jdl.data.Example(pixels, boxes, labels))
    return jdl.data.Dataset(examples, NAMES)


def write_scenes(folder, **counts):
    """As a YOLO folder, with that many images in each split."""
    for seed, (split, count) in enumerate(counts.items()):
        for kind in ("images", "labels"):
            (folder / kind / split).mkdir(parents=True)
        for index, example in enumerate(scenes(count, seed).examples):
            Image.fromarray(example.image).save(folder / "images" / split / f"{index}.png")
            near, far = np.split(example.boxes, 2, 1)
            rows = np.c_[example.labels, (near + far) / 2, far - near]
            np.savetxt(folder / "labels" / split / f"{index}.txt", rows, "%d %f %f %f %f")
    (folder / "classes.txt").write_text("\n".join(NAMES))
    return folder
