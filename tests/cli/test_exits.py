"""However a command ends, it gives at most one line, and never the status that means "differs"."""

import os
import pwd
import subprocess
import sys

import pytest

import jdl
from tests.cli.running import run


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


@pytest.mark.parametrize("code", [IN_A_COLLECTION, IN_AN_IMPORT, IN_A_LIBRARY], ids=["collection", "import", "caught"])
def test_ctrl_c_is_not_swallowed(code):
    code += "signal.signal(signal.SIGINT, signal.default_int_handler)\njdl.fetch = fetch"
    assert in_a_process("fetch", "demo", code=code) == (130, "")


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
