import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import jdl
from jdl.cli._images import distinct
from tests.cli.running import run
from tests.support import DATA, FAULTS, assert_close

CASE = DATA / "layers" / "yolo-mask"
MODEL = [CASE / "net.cfg", CASE / "net.weights"]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "in").mkdir()
    for seed, name in enumerate(["b [red].PNG", "a.bmp", "a.png"]):
        Image.fromarray(np.random.default_rng(seed).integers(0, 256, (60, 90, 3), np.uint8)).save(
            tmp_path / "in" / name
        )
    (tmp_path / "in" / "a.txt").write_text("0 0.5 0.5 0.1 0.1")
    return tmp_path / "in"


def test_json_holds_what_python_returns(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("JDL_CACHE", str(tmp_path / "cache"))  # An earlier test may have compiled this model.
    result = run("detect", *MODEL, folder, "--json", "--threshold", 0.2, "--iou", 0.3)
    lines = [json.loads(line) for line in result.stdout.splitlines()]
    assert (result.exit_code, result.stderr) == (0, "Compiling the network...\n")
    assert [line["image"] for line in lines] == [str(folder / name) for name in ("a.bmp", "a.png", "b [red].PNG")]
    predictor = jdl.for_inference(jdl.darknet.load(*MODEL))
    want, rows = (
        jdl.detect(predictor, folder / "a.png", score_threshold=0.2, iou_threshold=0.3),
        lines[1]["detections"],
    )
    assert len(rows) > 0
    assert list(rows[0]) == ["class_id", "name", "score", "box"]
    assert_close(
        [[row["class_id"], row["score"], *row["box"]] for row in rows],
        np.c_[want.class_id, want.confidence, want.xyxy],
        1e-7,
    )


def test_a_bad_image_is_reported_and_the_others_are_still_drawn(folder, tmp_path):
    (folder / "0.jpg").write_text("not an image")
    (tmp_path / "x.names").write_text("[bold]\x1b[2J\n" * jdl.darknet.load(*MODEL).classes)
    result = run(
        "detect",
        *MODEL,
        folder,
        "gone.jpg",
        "--out",
        tmp_path / "out",
        "--names",
        tmp_path / "x.names",
        "--threshold",
        0.2,
    )
    assert result.exit_code == 2
    assert "0.jpg: not an image" in result.stderr
    assert "gone.jpg: cannot be read" in result.stderr
    assert "b [red].PNG: " in result.stdout
    assert r"  [bold]\x1b[2J  0." in result.stdout
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["a-2.png", "a.png", "b [red].PNG"]
    drawn, original = (np.asarray(Image.open(path)) for path in (tmp_path / "out/a.png", folder / "a.bmp"))
    assert 0 < np.mean(drawn != original) < 1


def test_out_never_writes_over_an_image(folder):
    before = (folder / "a.png").read_bytes()
    result = run("detect", *MODEL, folder, "--out", folder)
    assert (result.exit_code, (folder / "a.png").read_bytes()) == (2, before)
    assert "would write over" in result.stderr


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.mp4"])
def test_out_replaces_only_what_jdl_wrote(name, tmp_path):
    source, target = tmp_path / name, tmp_path / "out" / name
    shutil.copy(FAULTS / "videos/rotated.mp4", source) if name == "a.mp4" else Image.new("RGB", (40, 30)).save(source)
    assert run("detect", "demo", source, "--out", target.parent).exit_code == 0
    again = run("detect", "demo", source, "--out", target.parent)
    assert again.exit_code == 0 and "Replacing 1 annotated file" in again.stderr
    shutil.copy(source, target)
    refused = run("detect", "demo", source, "--out", target.parent)
    assert (refused.exit_code, refused.stdout, target.read_bytes()) == (2, "", source.read_bytes())
    assert f"would write over {target}" in refused.stderr


def test_many_equal_names_are_numbered():
    """A search from 2 for each of them would take minutes."""
    paths = distinct([Path("x-3.jpg"), *[Path("x.jpg")] * 50_000])
    assert [path.name for path in (*paths[:4], paths[-1])] == ["x-3.jpg", "x.jpg", "x-2.jpg", "x-4.jpg", "x-50001.jpg"]


def test_what_a_folder_holds_besides_images_is_counted():
    result = run("detect", "demo", FAULTS / "files-skipped-silently/b", "--json")
    assert (result.exit_code, len(result.stdout.splitlines())) == (0, 1)
    assert "passed over 1 folder, 1 video, 1 other file: day2, four.mp4, three.heic" in result.stderr


def test_a_narrow_16_bit_image_is_reported_once_and_can_be_stretched():
    path = FAULTS / "narrow-16-bit/b.png"
    assert run("detect", "demo", path).stderr.count("warning: ") == 1
    result = run("detect", "demo", path, "--stretch-contrast")
    assert "4 detections" in result.stdout and "warning" not in result.stderr


def test_bad_input_gives_one_line_and_status_2(folder, tmp_path):
    classifier = DATA / "layers" / "softmax"
    for arguments, message in [
        ([*MODEL[::-1], folder], "right order"),
        ([*MODEL, tmp_path], "no images in this folder"),
        ([classifier / "net.cfg", classifier / "net.weights", folder], "has no [yolo]"),
        ([*MODEL, folder, "--out", folder / "a.txt"], "cannot make this folder"),
    ]:
        result = run("detect", *arguments)
        assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)
        assert message in result.stderr


@pytest.mark.exhaustive
def test_compiled_programs_are_kept_for_the_next_run_and_damage_changes_no_result(folder, tmp_path):
    environment = {key: value for key, value in os.environ.items() if "JAX_" not in key} | {"JDL_CACHE": str(tmp_path)}
    environment["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    command = [sys.executable, "-m", "jdl", "detect", *MODEL, folder, "--json"]
    runs = []
    for damage in (False, True):
        result = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
        entries = sorted((tmp_path / "compiled").iterdir())
        runs.append((result.stdout, entries))
        if not damage:
            shutil.rmtree(tmp_path / "detectors", ignore_errors=True)
            os.truncate(entries[0], 100)
            kept = entries[-1].stat().st_mtime_ns
    assert runs[0] == runs[1]
    assert entries[-1].stat().st_mtime_ns == kept


def test_help_does_not_wait_for_jax():
    code = "import sys, jdl.cli; jdl.cli.main(['detect', '-h'], standalone_mode=False); sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0


def test_a_runs_names_are_found_and_a_file_is_no_folder(folder, tmp_path):
    (tmp_path / "best.weights").write_bytes(MODEL[1].read_bytes())
    (tmp_path / "names.txt").write_text("cell\n" * jdl.darknet.load(*MODEL).classes)
    assert "  cell " in run("detect", MODEL[0], tmp_path / "best.weights", folder / "a.png", "--threshold", 0.2).stdout
    assert "looks like a file" in run("detect", *MODEL, folder, "--out", tmp_path / "out.png").stderr
