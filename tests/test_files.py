"""Files are written whole or not at all, and nothing is left behind."""

import resource
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import jdl
from jdl._base.ahead import ahead
from jdl._base.files import write_together, writing


@pytest.fixture
def limit_files_to():
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    yield lambda size: resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    resource.setrlimit(resource.RLIMIT_FSIZE, before)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_short_last_write_by_pillow_keeps_the_old_file(tmp_path, limit_files_to):
    (tmp_path / "a.jpg").write_bytes(b"old")
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (96, 128, 3), np.uint8))
    with pytest.raises(jdl.JdlError, match="cannot be written: File too large"), writing(tmp_path / "a.jpg") as file:
        limit_files_to(5000)
        image.save(file, "JPEG")
    assert contents(tmp_path) == {"a.jpg": b"old"}


def test_files_that_belong_together_are_all_replaced_or_none(tmp_path, limit_files_to):
    write_together({tmp_path / name: b"old" for name in "abc"})
    limit_files_to(5000)
    with pytest.raises(jdl.JdlError, match="b: cannot be written"):
        write_together({tmp_path / "a": b"new", tmp_path / "b": bytes(6000), tmp_path / "c": b"new"})
    assert contents(tmp_path) == dict.fromkeys("abc", b"old")


def test_the_next_run_removes_what_a_killed_one_left_but_not_a_live_ones_work(tmp_path):
    def write_in_a_process(name, then):
        code = f"import os\nfrom jdl._base.files import writing\nwith writing({str(tmp_path / name)!r}): {then}"
        subprocess.run([sys.executable, "-c", code])

    with writing(tmp_path / "live") as file:
        file.write(b"kept")
        write_in_a_process("killed", "os.kill(os.getpid(), 9)")
        assert len(list(tmp_path.iterdir())) == 2
        write_in_a_process("next", "pass")
    assert contents(tmp_path) == {"live": b"kept", "next": b""}


def test_work_that_was_queued_survives_a_failure_of_its_source():
    *done, failed = ahead(str, (6 // each for each in (1, 2, 3, 0, 6)), threads=2, depth=4)
    assert [each.result() for each in done] == ["6", "3", "2"]
    assert isinstance(failed.exception(), ZeroDivisionError)
