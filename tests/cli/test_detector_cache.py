"""A repeated `jdl detect` opens its compiled detector, and never a stale one."""

import hashlib
import importlib.metadata
import os
import shutil
import subprocess
import sys

import jax
import onnx
import pytest

import jdl
import jdl_kernels
from jdl.cli import _compile_cache, _detector_cache
from tests.cli.running import run
from tests.support import needs_kernels

pytestmark = needs_kernels


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.setenv("JDL_CACHE", str(tmp_path / "cache"))
    cfg, weights, names = (shutil.copyfile(path, tmp_path / path.name) for path in jdl.fetch("demo"))
    jdl.demo.write_scenes(tmp_path / "scenes", 2)
    return cfg, weights, names, next((tmp_path / "scenes").rglob("*.[jp][pn]g"))


def detect(cfg, weights, names, image, *options):
    result = run("detect", cfg, weights, image, "--names", names, "--json", *options)
    assert result.exit_code == 0
    return result.stdout, "Compiling" in result.stderr


def rewrite(path, old, new):
    """Keeps the file's size and time, so that only its content tells."""
    before = path.stat()
    assert old in path.read_bytes() and len(old) == len(new)
    path.write_bytes(path.read_bytes().replace(old, new))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.exhaustive
def test_any_change_to_the_files_or_the_size_compiles_again(files):
    cfg, weights, names, _ = files
    first, compiled = detect(*files, "--threshold", 0.01)
    assert compiled and detect(*files, "--threshold", 0.01) == (first, False)
    assert not detect(*files)[1]  # The threshold is no part of the compiled detector.
    seen = {first}
    last_filters = weights.read_bytes()[-400:]
    for change in [
        (names, names.read_bytes(), names.read_bytes().upper()),
        (cfg, b"leaky", b"relu "),
        (weights, last_filters, bytes(400)),
    ]:
        rewrite(*change)
        output, compiled = detect(*files, "--threshold", 0.01)
        assert compiled and output not in seen
        seen.add(output)
    assert detect(*files, "--threshold", 0.01, "--size", 128)[1]


def test_a_damaged_entry_is_made_again(files, tmp_path):
    first, _ = detect(*files)
    [entry] = (tmp_path / "cache" / "detectors").iterdir()
    whole = entry.read_bytes()
    swapped = whole[:-12288] + whole[-8192:-4096] + whole[-12288:-8192] + whole[-4096:]
    for damaged in (whole[:-2000] + bytes(1000) + whole[-1000:], swapped, whole[:1000], bytes(32)):
        entry.unlink()  # This process still maps it.
        entry.write_bytes(damaged)
        assert detect(*files) == (first, True)
    assert detect(*files) == (first, False)


def test_warnings_are_repeated_and_old_entries_go(files, tmp_path, monkeypatch):
    cfg, weights, _, image = files
    detect(*files)
    [old] = (tmp_path / "cache" / "detectors").iterdir()
    monkeypatch.setattr(_detector_cache, "_MAX_BYTES", old.stat().st_size * 1.5)
    (users := old.with_name("mine.onnx")).write_bytes(old.read_bytes())
    os.utime(users, (0, 0))
    cfg.write_text(cfg.read_text() + "\nunheard_of=1\n")
    first, second = (run("detect", cfg, weights, image).stderr for _ in range(2))
    assert "unheard_of" in second and first.replace("Compiling the network...\n", "") == second != first
    assert not old.exists() and users.exists()


def test_the_name_of_an_entry_covers_the_kernels_python_and_the_libraries(files, monkeypatch, tmp_path):
    (package := tmp_path / "kernels").mkdir()
    monkeypatch.setattr(jdl_kernels, "__file__", str(package / "__init__.py"))
    assert detect(*files)[1] and not detect(*files)[1]
    (package / "arithmetic.py").write_text("# changed")
    assert detect(*files)[1]
    version = importlib.metadata.version
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "99" if name == "flax" else version(name))
    assert detect(*files)[1]


def test_jaxs_compiled_programs_are_bounded_too(tmp_path, monkeypatch):
    monkeypatch.setenv("JDL_CACHE", str(tmp_path))
    monkeypatch.setattr(_compile_cache, "_MAX_BYTES", 250)
    names = ["notes.txt", *(f"jit_f-{digit * 64}-cache" for digit in "012")]
    with _compile_cache.bounded():
        (tmp_path / "compiled").mkdir()
        for age, name in enumerate(names):
            (tmp_path / "compiled" / name).write_bytes(bytes(100))
            os.utime(tmp_path / "compiled" / name, (age, age))
    assert {path.name for path in (tmp_path / "compiled").iterdir()} == {names[0], *names[2:]}


def test_onnx_weights_in_another_file_are_never_kept(files, tmp_path):
    jdl.export_onnx(jdl.load("demo"), path := tmp_path / "demo.onnx")
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="demo.data")
    assert run("detect", path, files[3]).exit_code == 0
    assert not (tmp_path / "cache" / "detectors").exists()


def test_a_model_that_the_users_code_builds_is_never_kept(files, tmp_path):
    (tmp_path / "built_demo.py").write_text("import jdl\nbuild = lambda: jdl.load('demo')\n")
    jdl.save(jdl.load("demo"), path := tmp_path / "demo.safetensors")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        assert run("detect", path, files[3], "--build", "built_demo:build").exit_code == 0
    assert not (tmp_path / "cache" / "detectors").exists()


def test_nothing_is_kept_if_jax_is_told_to_keep_nothing(files, tmp_path):
    jax.config.update("jax_enable_compilation_cache", False)
    try:
        assert detect(*files)[1] and not (tmp_path / "cache" / "detectors").exists()
    finally:
        jax.config.update("jax_enable_compilation_cache", True)


@pytest.mark.exhaustive
def test_a_kept_detector_needs_no_flax(files):
    code = "import sys, jdl.cli\ntry: jdl.cli.main()\nfinally: print('flax' in sys.modules)"
    command = [sys.executable, "-c", code, "detect", "demo", files[3], "--json"]
    first, second = (subprocess.run(command, capture_output=True, text=True, check=True).stdout for _ in range(2))
    assert first.endswith("True\n") and second == first.replace("True\n", "False\n")


def test_an_oversized_file_is_refused_before_it_is_hashed(files, tmp_path, monkeypatch):
    with (tmp_path / "big.onnx").open("wb") as file:
        file.truncate(2 << 30)
    hashed = []
    monkeypatch.setattr("hashlib.file_digest", lambda file, name: hashed.append(file.name) or hashlib.new(name))
    assert "too large for an ONNX file" in run("detect", tmp_path / "big.onnx", files[3]).stderr
    assert str(tmp_path / "big.onnx") not in hashed
