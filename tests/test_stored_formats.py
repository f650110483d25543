"""What jdl has ever written must open. When a format changes, add a folder to data/formats and keep the old ones.

Folder 1 is from e058848, and 2 from ebd2823. tests/stored_formats.py writes a new one.
"""

import gzip
import json
import os
import shutil

import numpy as np
import pytest
import safetensors

import jdl
from jdl._backend import wins
from jdl._base import migrations
from jdl.training._checkpoints import read_checkpoint
from tests.stored_formats import IMAGES, WINS, X, block, decoded, train
from tests.support import DATA, assert_close

FORMATS = DATA / "formats"


def each(pattern):
    return pytest.mark.parametrize("path", sorted(FORMATS.glob(pattern)), ids=lambda path: "-".join(path.parts[-2:]))


def test_every_version_of_every_format_has_a_file():
    def in_json(pattern, key):
        return {json.loads(path.read_bytes())[key] for path in FORMATS.glob(pattern)}

    def up_to(stored_format):
        return set(range(1, stored_format.version + 1))

    tensors = {safetensors.safe_open(path, "np").metadata()["jdl_format"] for path in FORMATS.glob("*/*.safetensors")}
    checkpoints = {read_checkpoint(path).record["format"] for path in FORMATS.glob("*/run/checkpoints")}
    assert set(map(int, tensors)) == up_to(migrations.TENSORS)
    assert checkpoints == up_to(migrations.CHECKPOINTS)
    assert in_json("*/run/metrics.json", "format") == up_to(migrations.METRICS)
    assert in_json("*/wins.json", "version") == up_to(migrations.WINS)


@pytest.mark.exhaustive
@each("*/run")
def test_a_checkpoint_gives_back_its_weights_and_history_and_goes_on(path, tmp_path):
    stored = shutil.copytree(path.parent, tmp_path / "stored")
    results = {path: path.read_bytes() for path in (stored / "run").glob("*.weights")}
    history = json.loads((stored / "run" / "metrics.json").read_text())["history"]
    for weights in results:
        weights.unlink()
    assert train(stored, steps=2, resume=True).history == history
    assert len(results) == 2 and results == {path: path.read_bytes() for path in results}
    assert [row["step"] for row in train(stored, steps=3, resume=True).history] == [1, 2, 3]
    assert read_checkpoint(stored / "run/checkpoints").record["run"]["step"] == 3


@each("*/dump*")
def test_a_dump_matches_the_model_of_its_run(path):
    assert [layer.matches for layer in jdl.compare(jdl.load(path.parent / "run"), path).layers] == [True, True]


@each("*/block.safetensors")
def test_safetensors_fill_a_module(path):
    jdl.training.restore(module := block(), path)
    module.eval()
    assert_close(module(X), np.load(path.parent / "block_output.npy"))


@each("*/[dgq]*.safetensors")
def test_a_saved_detector_gives_the_boxes_and_scores_that_it_gave(path):
    model = jdl.load(path)
    assert model.class_names == ("cat", "dog")
    assert_close(decoded(model), np.load(path.parent / f"{path.stem}_output.npy"), 1e-4)


@pytest.mark.exhaustive
@each("*/*.header.gz")
def test_a_saved_network_is_built_with_the_variables_that_it_had(path, tmp_path):
    (file := tmp_path / "a.safetensors").write_bytes(header := gzip.decompress(path.read_bytes()))
    ends = [entry["data_offsets"][1] for entry in json.loads(header[8:]).values() if "data_offsets" in entry]
    os.truncate(file, len(header) + max(ends))
    model, name = jdl.load(file), path.name.partition(".")[0]
    side = {"SSD300": 300, "SSDLite": 320}.get(name)
    assert (type(model).__name__, model.class_names) == (name, ("cat", "dog"))
    assert model.detector_spec.input_shape[:2] == ((side, side) if side else (64, 96))


@each("*/report")
def test_a_report_is_recognised_and_its_successor_says_all_that_it_said(path, tmp_path):
    jdl.evaluate(jdl.load(path.parent / "run"), IMAGES, out=shutil.copytree(path, tmp_path / "report"))
    old, new = (json.loads((folder / "report.json").read_text()) for folder in (path, tmp_path / "report"))
    assert {key: new[key] for key in old if key != "format"} == {key: old[key] for key in old if key != "format"}


@each("*/wins.json")
def test_a_table_of_wins_names_its_kernels(path):
    assert wins.read(path) == WINS


def test_an_export_with_the_first_metadata_detects_as_its_model_does():
    sources = DATA / "onnx_metadata" / "1.onnx", FORMATS / "1" / "run"
    got, want = (jdl.detect(jdl.for_inference(jdl.load(each)), X[0], score_threshold=0) for each in sources)
    assert got.names == want.names == ("cat", "dog") and len(want)
    assert_close(got.xyxy, want.xyxy, 1e-4)
