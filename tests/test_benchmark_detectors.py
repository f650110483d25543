"""The networks that the benchmarks write for themselves must be the published ones."""

import dataclasses
import importlib

import numpy as np
import pytest

import jdl
from jdl.darknet._config import read_config
from jdl.darknet.sections.heads import Head
from tests.support import REFERENCE, ROOT, needs_reference


@pytest.fixture
def detectors(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("detectors")


def described(path):
    """Each layer's kind, its sources, and the options that decide its arithmetic."""
    for _, name, section, sources, _ in read_config(path, "alexeyab").layers:
        options = {"classes": section.classes} if isinstance(section, Head) else dataclasses.asdict(section)
        if name == "convolutional" and section.size == 1:
            del options["pad"]  # which pads by nothing
        yield name, sources, {key: value for key, value in options.items() if key not in ("layers", "from_")}


@needs_reference
@pytest.mark.parametrize("name", ["yolo-fastest-1.1", "yolov4-tiny", "yolov3-tiny", "yolov2", "yolov3", "yolov4"])
def test_the_written_cfgs_have_the_published_layers(detectors, name, tmp_path):
    cfg = detectors.Cfg(416)
    detectors.DETECTORS[name].describe(cfg.input)
    (tmp_path / "net.cfg").write_text(cfg.text())
    trained = REFERENCE / "trained" / name / "net.cfg"
    published = trained if trained.exists() else REFERENCE / "cfg" / "alexeyab" / f"{name}.cfg"
    assert list(described(tmp_path / "net.cfg")) == list(described(published))


def test_the_random_weights_carry_the_image_to_the_heads(detectors):
    """Else a comparison of outputs would pass whatever the early layers did."""
    x = np.random.default_rng(0).standard_normal((2, 64, 96, 3), np.float32)
    for first, second in jdl.for_inference(detectors.DETECTORS["yolov4-tiny"].load())(x):
        assert 0.1 < np.std(first) < 10
        assert np.std(first - second) > 0.1 * np.std(first)
