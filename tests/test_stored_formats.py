"""What earlier releases wrote must open. When a format changes, add a folder to data/formats and keep the old ones.

`python -m tests.test_stored_formats FOLDER` writes one.
"""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from flax import nnx

import jdl
from jdl._modules import tensors
from tests.support import DATA, assert_close, randomised

STORED = sorted((DATA / "formats").glob("*"))
CFG = "[net]\nwidth=8\nheight=4\nchannels=3\n[conv]\nfilters=7\nstride=2\nbatch_normalize=1\n[yolo]\nclasses=2\n"
X = np.linspace(0, 1, 96, dtype=np.float32).reshape(1, 4, 8, 3)
IMAGES = jdl.data.Dataset([jdl.data.Example(X[0], [[0.25, 0.25, 0.75, 1]], [1])], ["cat", "dog"])


def train(folder, **options):
    model = jdl.darknet.load(folder / "net.cfg")
    return jdl.train(model, IMAGES, folder / "run", validation=IMAGES, devices=1, log=None, **options)


def block():
    return jdl.nn.ConvBlock(3, 2, 1, rngs=nnx.Rngs(0))


def write(folder):
    folder.mkdir(parents=True)
    (folder / "net.cfg").write_text(CFG)
    model, module = train(folder, steps=2, validations=1).model, randomised(block())
    for name in ("batches.jpg", "metrics.png"):
        (folder / "run" / name).unlink()
    shutil.rmtree(folder / "run" / "report")
    for name in ("dump.npz", "dump"):
        jdl.save_dump(model, X, folder / name)
    tensors.save(module, folder / "block.safetensors")
    module.eval()
    np.save(folder / "block_output.npy", module(X))


@pytest.fixture(params=STORED, ids=lambda path: path.name)
def stored(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "stored")


def test_a_checkpoint_gives_back_its_weights_and_history_and_goes_on(stored):
    results = {path: path.read_bytes() for path in (stored / "run").glob("*.weights")}
    history = json.loads((stored / "run" / "metrics.json").read_text())["history"]
    for path in results:
        path.unlink()
    assert train(stored, steps=2, resume=True).history == history
    assert len(results) == 2 and results == {path: path.read_bytes() for path in results}
    assert [row["step"] for row in train(stored, steps=3, resume=True).history] == [1, 2, 3]


def test_dumps_match_their_model(stored):
    model = jdl.darknet.load(stored / "run" / "best.cfg", stored / "run" / "best.weights")
    for name in ("dump.npz", "dump"):
        assert [layer.matches for layer in jdl.compare(model, stored / name).layers] == [True, True]


def test_safetensors_fill_a_module(stored):
    jdl.training.restore(module := block(), stored / "block.safetensors")
    module.eval()
    assert_close(module(X), np.load(stored / "block_output.npy"))


def test_an_export_with_the_first_metadata_detects_as_its_model_does():
    sources = DATA / "onnx_metadata" / "1.onnx", DATA / "formats" / "1" / "run"
    got, want = (jdl.detect(jdl.for_inference(jdl.load(each)), X[0], score_threshold=0) for each in sources)
    assert got.names == want.names == ("cat", "dog") and len(want)
    assert_close(got.xyxy, want.xyxy, 1e-4)


if __name__ == "__main__":
    write(Path(sys.argv[1]))
