"""Runs of the command in processes of their own: killed, out of disk, and two at once."""

import json
import os
import signal
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest
from flax import nnx

import jdl
from tests.support import ROOT, assert_close
from tests.training.scenes import write_cfg, write_scenes

PRELUDE = """
import functools, os, resource, signal, jax, jdl.cli
from jdl.training._loop import Loop
jax.config.update("jax_disable_most_optimizations", True)

def before_second_checkpoint(action, save=Loop._save):
    Loop._save = lambda loop: (loop.record.step == 4 and action(), save(loop))
"""
# This dies with a checkpoint written, but not yet in its place.
KILLED = """
def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)
before_second_checkpoint(lambda: setattr(os, "fsync", die))
"""
DISK_FULL = "before_second_checkpoint(lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096)))"
# Gloo would listen at the address of the machine's name.
LOOPBACK = """
from jax._src.lib import _jax
_jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
"""


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    folder = tmp_path_factory.mktemp("task")
    task = [write_cfg(folder), write_scenes(folder / "data", train=12, val=5), "--steps", 6, "--validations", 3]
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    environment |= {"PYTHONPATH": str(ROOT), "JAX_PLATFORMS": "cpu"}
    started = []

    def start(out, *options, code="", cached=True):
        arguments = map(str, ["train", *task, "--out", out, *options])
        cache = {"JAX_COMPILATION_CACHE_DIR": str(folder / "cache"), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
        command = [sys.executable, "-c", f"{PRELUDE}{code}\njdl.cli.main()", *arguments]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.append(subprocess.Popen(command, env=environment | (cache if cached else {}), **pipes))
        return started[-1]

    yield start
    for process in started:
        process.kill()


def finish(process, status=0):
    _, errors = process.communicate(timeout=300)
    assert process.returncode == status, errors
    return errors


@pytest.fixture(scope="module")
def unbroken(start, tmp_path_factory):
    finish(start(out := tmp_path_factory.mktemp("unbroken")))
    return out


def history(out):
    return [row | {"seconds": None} for row in json.loads((out / "metrics.json").read_text())["history"]]


@pytest.mark.exhaustive
def test_after_kill_9_and_then_a_full_disk_the_run_resumes_exactly(start, unbroken, tmp_path):
    finish(start(tmp_path, code=KILLED), -signal.SIGKILL)
    assert len(list((tmp_path / "checkpoints").iterdir())) == 2
    errors = finish(start(tmp_path, "--resume", code=DISK_FULL), 2)
    assert "state.safetensors: cannot be written: File too large. Make room and resume" in errors
    assert "Traceback" not in errors
    assert "Resuming after step 2" in finish(start(tmp_path, "--resume"))
    for name in ("best.weights", "last.weights", "best.cfg"):
        assert (tmp_path / name).read_bytes() == (unbroken / name).read_bytes()
    assert history(tmp_path) == history(unbroken)


@pytest.mark.exhaustive
def test_two_processes_give_the_one_device_result(start, unbroken, tmp_path):
    """They take over a run that one process began, and share no folder."""
    finish(start(tmp_path / "0", code=KILLED), -signal.SIGKILL)
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        options = ["--resume", "--coordinator", f"127.0.0.1:{free.getsockname()[1]}", "--processes", 2]
    processes = [start(tmp_path / str(i), *options, "--process-id", i, code=LOOPBACK, cached=False) for i in (0, 1)]
    assert "2 CPU devices in 2 processes" in next(iter([finish(process) for process in processes]))
    assert not (tmp_path / "1").exists()

    def outcome(out):
        state = nnx.state(jdl.darknet.load(out / "best.cfg", out / "last.weights"))
        rows = [[*row["loss"].values(), *row.get("ap50", [])] for row in history(out)]
        return np.concatenate([np.ravel(each) for each in (*jax.tree.leaves(state), *rows)])

    assert_close(outcome(tmp_path / "0"), outcome(unbroken), 2e-5)
    two, one = (json.loads((out / "report/report.json").read_text()) for out in (tmp_path / "0", unbroken))
    assert two["confusion"] == one["confusion"] and two["overall"] == pytest.approx(one["overall"], abs=1e-4)
