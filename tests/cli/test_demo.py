import gc
import io
import pickle

import numpy as np
from PIL import Image

import jdl
from tests.cli.running import run


def test_the_demo_draws_what_it_finds_and_agrees_with_plain_jax(tmp_path):
    result, scene = run("demo", "--out", tmp_path / "demo.png"), jdl.demo.scene(0)
    assert result.exit_code == 0
    assert f"{len(scene.labels)} shapes: {len(scene.labels)} detections" in result.stdout
    assert "outputs agree" in result.stdout
    assert 0.01 < np.mean(np.asarray(Image.open(tmp_path / "demo.png")) != scene.image) < 0.2


def test_the_small_shipped_detector_finds_the_shapes_in_new_scenes(tmp_path):
    assert run("demo", "--scenes", tmp_path / "scenes", "--count", 30).exit_code == 0
    assert "there already" in run("demo", "--scenes", tmp_path / "scenes").stderr
    assert jdl.evaluate(jdl.load("demo"), jdl.data.load(tmp_path / "scenes", "train")).map50 > 0.98
    assert jdl.fetch("demo")[1].stat().st_size < 1_000_000


def test_detections_draw_themselves_but_keep_no_pixels_alive():
    image = jdl.demo.scene(1).image.copy()
    found = jdl.detect(jdl.for_inference(jdl.load("demo")), image)
    assert np.array_equal(Image.open(io.BytesIO(found._repr_png_())), jdl.draw(image, found, jdl.demo.NAMES))
    assert len(pickle.dumps(found)) < 2000
    del image
    gc.collect()
    assert found._repr_png_() is None


def test_data_with_none_of_the_models_classes_gets_one_line(tmp_path):
    jdl.demo.write_scenes(tmp_path / "scenes", 10)
    (tmp_path / "pets.names").write_text("cat\ndog\nfish\n")
    result = run("eval", *jdl.fetch("demo")[:2], tmp_path / "scenes", "--names", tmp_path / "pets.names")
    assert (result.exit_code, result.stderr.count("\n")) == (2, 1)
    assert "none of its classes (circle, square, triangle)" in result.stderr


def test_an_option_that_would_do_nothing_is_refused(tmp_path):
    assert "--count has no effect without --scenes" in run("demo", "--count", 20).stderr
    assert "--out has no effect with --scenes" in run("demo", "--scenes", tmp_path, "--out", "mine.png").stderr


def test_the_demo_replaces_no_picture_but_its_own(tmp_path):
    Image.new("L", (4, 3)).save(tmp_path / "mine.png")
    assert "would write over" in run("demo", "--out", tmp_path / "mine.png").stderr
    assert Image.open(tmp_path / "mine.png").size == (4, 3)
