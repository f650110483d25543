"""What docs/installing.md says of the systems that CI does not run on."""

import sys
from types import SimpleNamespace

import pytest
from packaging import tags

import hatch_build


@pytest.mark.parametrize("pythons_own", ["macosx-10.9-universal2", "macosx-14.5-arm64"])
def test_pip_takes_a_macos_wheel_only_where_its_libraries_run(monkeypatch, pythons_own):
    monkeypatch.setattr(hatch_build, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(hatch_build, "platform", SimpleNamespace(machine=lambda: "arm64"))
    monkeypatch.setattr(hatch_build, "sysconfig", SimpleNamespace(get_platform=lambda: pythons_own))
    tag, flags = hatch_build.wheel_platform()
    assert all(tag in tags.mac_platforms(version, "arm64") for version in [(11, 0), (14, 5), (26, 0)])
    assert tag not in tags.mac_platforms((14, 5), "x86_64")
    assert flags == ["-arch", "arm64", "-mmacosx-version-min=11.0"]


def test_windows_is_told_that_it_gets_no_kernels(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(hatch_build, "sys", SimpleNamespace(platform="win32", stderr=sys.stderr))
    assert hatch_build.compile_all(tmp_path) == []
    assert "do not support Windows" in capsys.readouterr().err
