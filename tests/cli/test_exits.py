"""However a command ends, it gives at most one line, and never the status that means "differs"."""

import os
import pwd
import subprocess
import sys

import jax
import pytest
from PIL import Image

import jdl
from jdl_kernels.cpu import library
from tests.cli.running import run
from tests.support import needs_kernels


def in_a_process(*arguments, code="", **options):
    command = [sys.executable, "-c", f"import jdl.cli\n{code}\njdl.cli.main()", *arguments]
    result = subprocess.run(command, **{"stderr": subprocess.PIPE, "text": True, "timeout": 120} | options)
    return result.returncode, result.stderr


@pytest.mark.parametrize("arguments", [["fetch", "demo"], ["--help"]])
def test_a_closed_pipe_and_a_full_disk(arguments):
    reader, writer = os.pipe()
    os.close(reader)
    assert in_a_process(*arguments, stdout=writer) == (141, "")
    assert in_a_process("fetch", "no-such-model", stderr=writer)[0] in (2, 141)
    os.close(writer)
    with open("/dev/full", "w") as full:  # noqa: PTH123
        assert in_a_process(*arguments, stdout=full) == (
            2,
            "error: the output cannot be written: No space left on device\n",
        )


IN_A_COLLECTION = """
import gc, signal, time
def interrupt(*_):
    gc.callbacks.remove(interrupt)
    signal.raise_signal(signal.SIGINT)
def fetch(name):
    gc.callbacks.append(interrupt)
    gc.collect()
    for _ in range(6000):
        time.sleep(0.01)
"""
# A busy machine may start a thread so slowly that the repeated signal comes meanwhile.
ON_A_BUSY_MACHINE = f"""{IN_A_COLLECTION}
import threading
delays = [0.2]
threading.Timer.start = lambda self: (threading.Thread.start(self), delays and time.sleep(delays.pop()))
"""
IN_AN_IMPORT = """
import signal
def fetch(name):
    try:
        signal.raise_signal(signal.SIGINT)
    except KeyboardInterrupt:
        raise ImportError("initialization failed")
"""
IN_A_LIBRARY = """
import contextlib, signal
def fetch(name):
    with contextlib.suppress(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)
    return []
"""


@pytest.mark.parametrize(
    "code",
    [IN_A_COLLECTION, ON_A_BUSY_MACHINE, IN_AN_IMPORT, IN_A_LIBRARY],
    ids=["collection", "busy", "import", "caught"],
)
def test_ctrl_c_is_not_swallowed(code):
    code += "signal.signal(signal.SIGINT, signal.default_int_handler)\njdl.fetch = fetch"
    assert in_a_process("fetch", "demo", code=code) == (130, "")


@pytest.mark.parametrize(("name", "status"), [("SIGTERM", 143), ("SIGHUP", 129)])
def test_other_signals_clean_up_as_ctrl_c_does(name, status, tmp_path):
    code = f"""
import signal
from jdl._base.files import writing_folder
signal.signal(signal.{name}, signal.SIG_DFL)
def fetch(name):
    with writing_folder({str(tmp_path / "labels")!r}):
        signal.raise_signal(signal.{name})
jdl.fetch = fetch"""
    assert in_a_process("fetch", "demo", code=code) == (status, "")
    assert not list(tmp_path.iterdir())


def test_a_fault_of_jdls_own_has_a_status_of_its_own(monkeypatch):
    monkeypatch.setattr(jdl, "fetch", lambda _: 1 / 0, raising=False)
    result = run("fetch", "demo")
    assert result.exit_code == 70 and "ZeroDivisionError" in result.stderr


def test_no_home_folder(monkeypatch):
    for name in ("HOME", "JDL_CACHE", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    assert run("fetch", "demo").exit_code == 0
    result = run("fetch", "yolov2")
    assert result.exit_code == 2 and "no such home folder; set JDL_CACHE" in result.stderr


def test_a_usage_error_that_cannot_be_printed():
    with open("/dev/full", "w") as full:  # noqa: PTH123
        assert in_a_process("fetch", "--no-such-option", stderr=full)[0] == 2


@needs_kernels
def test_a_kernel_that_runs_out_of_memory_is_one_line(monkeypatch):
    def fetch(name):
        jax.block_until_ready(library.run_program([], [], [(1,)], scratch=1 << 47))

    monkeypatch.setattr(jdl, "fetch", fetch)
    result = run("fetch", "demo")
    assert (result.exit_code, result.stderr.count("\n")) == (2, 1)
    assert "there is not enough memory" in result.stderr


def test_a_bad_number_of_threads_is_one_line(monkeypatch, tmp_path):
    monkeypatch.setenv("JDL_THREADS", "many")
    Image.new("RGB", (40, 30)).save(tmp_path / "a.png")
    result = run("detect", "demo", tmp_path / "a.png")
    assert result.exit_code == 2
    assert result.stderr == "error: JDL_THREADS must be a whole number of at least 1, not 'many'\n"
