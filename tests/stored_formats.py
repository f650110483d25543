"""Writes a folder of tests/data/formats: `python -m tests.stored_formats FOLDER [PART...]`.

The parts use only released calls where they can, so that this file also runs in a checkout of a release.
"""

import gzip
import shutil
import sys
from pathlib import Path

import jax
import numpy as np
from flax import nnx

import jdl
from jdl._backend import wins
from tests.formats import onnx_files
from tests.support import randomised

CFG = "[net]\nwidth=8\nheight=4\nchannels=3\n[conv]\nfilters=7\nstride=2\nbatch_normalize=1\n[yolo]\nclasses=2\n"
X = np.linspace(0, 1, 96, dtype=np.float32).reshape(1, 4, 8, 3)
IMAGES = jdl.data.Dataset([jdl.data.Example(X[0], [[0.25, 0.25, 0.75, 1]], [1])], ["cat", "dog"])
PHOTO = np.random.default_rng(0).integers(0, 256, (32, 64, 3), np.uint8)
WINS = {"TPU v5 lite": {"a layer": {"kernels": "tpu", "tiles": [8, 128]}}}
NETWORKS = {
    "YOLOv8": lambda rngs: jdl.yolo.YOLOv8(2, input_size=(64, 96), rngs=rngs),
    "YOLO11": lambda rngs: jdl.yolo.YOLO11(2, input_size=(64, 96), rngs=rngs),
    "YOLO26": lambda rngs: jdl.yolo.YOLO26(2, input_size=(64, 96), rngs=rngs),
    "YOLOX": lambda rngs: jdl.yolo.YOLOX(2, input_size=(64, 96), rngs=rngs),
    "SSD300": lambda rngs: jdl.ssd.SSD300(2, variant="torchvision", rngs=rngs),
    "SSDLite": lambda rngs: jdl.ssd.SSDLite(2, rngs=rngs),
}


def train(folder, **options):
    model = jdl.darknet.load(folder / "net.cfg")
    return jdl.train(model, IMAGES, folder / "run", validation=IMAGES, devices=1, log=None, **options)


def block():
    return jdl.nn.ConvBlock(3, 2, 1, rngs=nnx.Rngs(0))


def decoded(model):
    spec = model.detector_spec
    x = PHOTO[None].astype(np.float32) / 255
    return np.concatenate(jax.jit(lambda x: spec.decode(model(x), x.shape[1:3]))(x), -1)


def write_run(folder):
    (folder / "net.cfg").write_text(CFG)
    model = train(folder, steps=2, validations=1).model
    for name in ("batches.jpg", "metrics.png", ".lock"):
        (folder / "run" / name).unlink(missing_ok=True)
    shutil.rmtree(folder / "run" / "report")
    for name in ("dump.npz", "dump"):
        jdl.save_dump(model, X, folder / name)
    jdl.save(module := randomised(block()), folder / "block.safetensors")
    module.eval()
    np.save(folder / "block_output.npy", module(X))


def write_report(folder):
    jdl.evaluate(jdl.load(folder / "run"), IMAGES, out=folder / "report")
    for path in (folder / "report").glob("*.*g"):  # the pictures
        path.unlink()


def write_graph(folder):
    builder = onnx_files.Builder()
    model = jdl.load(path := builder.save(folder / "a.onnx", onnx_files.ultralytics(builder), **onnx_files.METADATA))
    Path(path).unlink()
    model = jdl.train(model, IMAGES, folder / "graph", validation=IMAGES, steps=1, devices=1, log=None).model
    (folder / "graph" / "best.safetensors").rename(folder / "graph.safetensors")
    shutil.rmtree(folder / "graph")
    np.save(folder / "graph_output.npy", decoded(model))


def write_darknet(folder):
    jdl.save(model := jdl.load(folder / "run"), folder / "darknet.safetensors")
    np.save(folder / "darknet_output.npy", decoded(model))


def write_quantized(folder):
    model = jdl.quantize(jdl.load(folder / "graph.safetensors"), [PHOTO], max_error=0.9, log=None)
    jdl.save(model, folder / "quantized.safetensors")
    np.save(folder / "quantized_output.npy", decoded(model))


def write_networks(folder):
    """Only the headers are kept, since the weights are large. They are all 0."""
    for name, build in NETWORKS.items():
        graph, state = nnx.split(nnx.eval_shape(lambda build=build: build(nnx.Rngs(0))))
        model = nnx.merge(graph, jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), state))
        model.class_names = ("cat", "dog")
        jdl.save(model, path := folder / f"{name}.safetensors")
        data = path.read_bytes()
        path.unlink()
        path.with_suffix(".header.gz").write_bytes(
            gzip.compress(data[: 8 + int.from_bytes(data[:8], "little")], mtime=0)
        )


def write_wins(folder):
    wins.write(folder / "wins.json", WINS)


PARTS = {name.removeprefix("write_"): part for name, part in globals().items() if name.startswith("write_")}

if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(parents=True, exist_ok=True)
    for name in sys.argv[2:] or PARTS:
        PARTS[name](Path(sys.argv[1]))
