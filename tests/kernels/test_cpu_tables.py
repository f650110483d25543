"""The compiler, and not a user, finds a case that was left out of the C++ tables."""

import re
import shutil
import subprocess

import pytest

from tests.support import ROOT


@pytest.mark.exhaustive
@pytest.mark.skipif(not shutil.which("c++"), reason="there is no C++ compiler")
@pytest.mark.parametrize(
    ("header", "old", "new", "error"),
    [
        ("kinds.h", "kDirect,\n", "kDirect, kForgotten,", "kForgotten.* not handled in switch"),
        ("activation.h", "kHardSigmoid\n};", "kHardSigmoid, kForgotten };", "kForgotten.* not handled in switch"),
        ("step_upsample.h", "/*can_round=*/true,", "", "missing .*can_round"),
    ],
)
def test_a_forgotten_case_is_a_compile_error(tmp_path, header, old, new, error):
    shutil.copytree(ROOT / "jdl_kernels" / "cpu" / "src", tmp_path, dirs_exist_ok=True)
    (tmp_path / header).write_text((tmp_path / header).read_text("utf-8").replace(old, new), "utf-8")
    command = ["c++", "-std=c++17", "-fsyntax-only", "-Wfatal-errors", "-x", "c++", tmp_path / "kinds.h"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode
    assert re.search(f"error: .*{error}", result.stderr), result.stderr
