import dataclasses
import json
import os
import platform
import shutil
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest
from flax import nnx
from PIL import Image

import jdl
from tests.cli.running import run
from tests.training.scenes import scenes, write_cfg, write_scenes


@pytest.fixture
def task(tmp_path):
    return write_cfg(tmp_path), write_scenes(tmp_path / "data", train=40, val=6, test=10)


def test_from_fresh_weights_to_a_detector_that_works_on_unseen_images(task, tmp_path):
    (cfg, data), out = task, tmp_path / "run [1]"
    out.mkdir()
    for name in ("best.weights", "notes.txt"):
        (out / name).write_text("mine")
    options = ["--out", out, "--steps", 300, "--learning-rate", 0.02, "--validations", 2, "--devices", 1]
    refused = run("train", cfg, data, *options)
    assert (refused.exit_code, (out / "best.weights").read_text()) == (2, "mine")

    result = run("train", cfg, data, *options, "--overwrite")
    best = max(row.get("map50", 0) for row in json.loads((out / "metrics.json").read_text())["history"])
    assert result.exit_code == 0
    assert f"Best validation mAP@0.5: {best:.4f}" in result.stdout
    assert result.stderr.count("validation mAP@0.5") == 2
    assert [(out / name).read_text() for name in ("names.txt", "notes.txt")] == ["red\nblue\n", "mine"]
    assert [Image.open(out / name).format for name in ("metrics.png", "batches.jpg")] == ["PNG", "JPEG"]
    trained = [out / "best.cfg", out / "best.weights"]
    assert json.loads(run("eval", *trained, data, "--json").stdout)["map50"] == best
    scored = run("eval", out, data, "--out", tmp_path / "report").stdout
    assert result.stdout.startswith(scored) and "Best F1" in scored
    for name in ("report.json", "curves.png", "confusion.png", "worst.jpg"):
        assert (out / "report" / name).read_bytes() == (tmp_path / "report" / name).read_bytes()
    assert jdl.evaluate(jdl.darknet.load(*trained), data, split="test").map50 > 0.85

    again = run("train", trained[0], data, "--weights", trained[1], "--out", out, "--overwrite")
    assert again.exit_code == 2
    assert "would replace the file that it starts from" in again.stderr


def test_every_fault_is_listed_before_training_starts(task, tmp_path):
    cfg, data = task
    (data / "labels/train/3.txt").write_text("0 .5 .5 .1 .1\n0 48 32 20 20\n")
    (data / "labels/train/4.txt").write_text("7 .5 .5 .1 .1\n")
    (data / "images/train/5.png").write_text("[bold]")
    result = run("train", cfg, data, "--out", tmp_path / "run")
    assert (result.exit_code, result.stdout) == (2, "")
    for text in ("3.txt, line 2: these look like pixels", "4.txt, line 1: unknown class 7", "5.png: not an image"):
        assert text in result.stderr
    assert not (tmp_path / "run").exists()

    result = run("train", cfg, data, "--out", tmp_path / "run", "--preview", "--skip-bad", "--size", "256x128")
    assert (result.exit_code, result.stderr.count("warning: left out: ")) == (0, 3)
    assert [path.name for path in (tmp_path / "run").iterdir()] == ["batches.jpg"]
    assert Image.open(result.stdout.strip()).size == (4 * 256 + 12, 4 * 128 + 12)


def test_some_of_the_classes_can_be_trained_on_all_of_the_images(task, tmp_path):
    (tmp_path / "own.names").write_text("blue")
    options = ["--out", tmp_path / "run", "--names", tmp_path / "own.names", "--preview", "--skip-unknown"]
    errors = run("train", *task, *options).stderr
    red, blue = np.bincount(np.concatenate([each.labels for each in scenes(40).examples]))
    assert f"left out {red} objects of unknown classes: red ({red})" in errors
    assert f"40 images, {blue} objects, 1 class" in errors and "val): 6 images" in errors


@pytest.mark.exhaustive
@pytest.mark.parametrize("field", dataclasses.fields(jdl.data.Augmentation), ids=lambda field: field.name)
def test_each_augmentation_can_be_set_and_changes_the_images(task, tmp_path, field):
    def preview(value):
        changes = ["--augment", "jitter=0.4", "--augment", f"{field.name}={value}"]
        assert run("train", *task, "--out", tmp_path, "--preview", *changes).exit_code == 0
        return (tmp_path / "batches.jpg").read_bytes()

    assert preview(1) != preview(0 if field.default == 0 else 2)


@pytest.mark.exhaustive
def test_the_other_options_reach_the_run(task, tmp_path):
    (cfg, data), out = task, tmp_path / "run"
    (tmp_path / "own.names").write_text("green\nblue\nred")
    options = "--recipe darknet --batch-size 6 --accumulate 2 --learning-rate 1e-4 --size 64x32 --anchors keep"
    options += " --freeze 1 --bfloat16 --low-memory --seed 7 --devices 1 --dialect pjreddie --steps 2 --validations 1"
    files = ["--out", out, "--names", tmp_path / "own.names", "--val", write_scenes(tmp_path / "other", val=3)]
    result = run("train", cfg, data, *files, *options.split())
    assert result.exit_code == 0, result.stderr
    assert "other (YOLO): 3 images" in result.stderr and "2 steps in batches of 6" in result.stderr
    assert (out / "names.txt").read_text().split() == ["green", "blue", "red"]
    assert json.loads((out / "metrics.json").read_text())["history"][-1]["rate"] == pytest.approx(1e-4)
    start = jdl.darknet.load(cfg, dialect="pjreddie", rngs=nnx.Rngs(7))
    trained = jdl.darknet.load(out / "best.cfg", out / "best.weights", dialect="pjreddie")
    assert (trained.input_shape, trained._config.layers[-1].section.anchors) == ((32, 64, 3), (8, 8, 16, 12))
    same = [np.array_equal(*(model.layers[i].kernel[...] for model in (start, trained))) for i in (0, 1)]
    assert same == [True, False]


@pytest.mark.parametrize("options", [["--size", "big"], ["--augment", "flip"], ["--processes", 2], ["--minutes", 0]])
def test_bad_options(task, tmp_path, options):
    result = run("train", *task, "--out", tmp_path / "run", *options)
    assert result.exit_code == 2
    assert options[0] in result.stderr


@pytest.mark.parametrize(
    ("coordinator", "chosen", "bound"),
    [
        ("host0:7000", None, "192.0.2.1:7000"),
        ("myself:7000", None, None),
        ("localhost:7000", None, "localhost:7000"),
        ("127.0.0.1:7000", None, "127.0.0.1:7000"),
        ("host0:7000", "127.0.0.2:7001", "127.0.0.2:7001"),
    ],
)
def test_where_the_coordinator_listens_and_that_several_processes_keep_no_programs(
    coordinator, chosen, bound, monkeypatch
):
    calls = []

    def initialize(*_, coordinator_bind_address, **__):
        calls.append((coordinator_bind_address, os.environ.get("JAX_COMPILATION_CACHE_DIR")))
        raise jdl.JdlError("no further")

    monkeypatch.setattr(jax.distributed, "initialize", initialize)
    # Nothing is looked up or opened. 192.0.2.1 is reserved for examples.
    addresses = {"host0": ["127.0.1.1", "192.0.2.1"], "myself": ["127.0.1.1", "::1"]}
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *_, **__: [(*[0] * 4, (ip, 0)) for ip in addresses[host]])
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    monkeypatch.setenv("JAX_COORDINATOR_BIND_ADDRESS", chosen or "")
    result = run(
        "train", "demo", "data", "--out", "run", "--coordinator", coordinator, "--processes", 2, "--process-id", 0
    )
    assert calls == ([(bound, None)] if bound else [])
    assert bound or "JAX_COORDINATOR_BIND_ADDRESS" in result.stderr


def test_what_was_resolved_is_printed_first_with_any_overlap(task, tmp_path):
    cfg, data = task
    shutil.copy(data / "images/train/7.png", data / "images/val/2.png")
    errors = run("train", cfg, data, "--out", tmp_path / "run", "--preview").stderr
    examples = scenes(40).examples
    red, blue = np.bincount(np.concatenate([each.labels for each in examples[:7] + examples[8:]]))
    assert f"  folders: {data / 'images/train'} (39)\n  objects: red ({red}), blue ({blue})\nValidating on" in errors
    assert f"1 image out of training, for being in the validation set too: {data / 'images/train/7.png'}" in errors


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's allocator is tuned")
def test_memory_that_a_thread_frees_is_not_faulted_in_again(monkeypatch):
    monkeypatch.delenv("LD_PRELOAD", raising=False)  # CI puts another allocator in its place
    code = """
import concurrent.futures, resource
from jdl.cli._allocator import keep_freed_memory
def faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    bytearray(128 << 20)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
keep_freed_memory()
pool = concurrent.futures.ThreadPoolExecutor(1)
print(pool.submit(faults).result(), pool.submit(faults).result())
"""
    first, second = map(int, subprocess.check_output([sys.executable, "-c", code]).split())
    assert second < first / 10
