"""The number of threads follows JDL_THREADS, the process's affinity and a container's quota."""

import os

import pytest

from jdl_kernels import threads


@pytest.fixture
def cgroup(tmp_path, monkeypatch):
    monkeypatch.setattr(threads, "_CGROUP", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(12)), raising=False)
    monkeypatch.delenv("JDL_THREADS", raising=False)
    (tmp_path / "cpu").mkdir()
    return tmp_path


@pytest.mark.parametrize(
    ("files", "count"),
    [
        ({}, 12),
        ({"cpu.max": "max 100000\n"}, 12),
        ({"cpu.max": "350000 100000\n"}, 3),
        ({"cpu.max": "50000 100000\n"}, 1),
        ({"cpu.max": "6400000 100000\n"}, 12),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 12),
        ({"cpu/cpu.cfs_quota_us": "400000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 4),
    ],
)
def test_a_containers_quota(cgroup, files, count):
    for name, text in files.items():
        (cgroup / name).write_text(text, "ascii")
    assert threads.thread_count() == count


def test_the_setting_overrides_the_quota_but_not_the_affinity(cgroup, monkeypatch):
    (cgroup / "cpu.max").write_text("200000 100000\n", "ascii")
    for setting, count in {"1": 1, "5": 5, "99": 12}.items():
        monkeypatch.setenv("JDL_THREADS", setting)
        assert threads.thread_count() == count
    for setting in ("0", "-2", "all"):
        monkeypatch.setenv("JDL_THREADS", setting)
        with pytest.raises(ValueError, match="JDL_THREADS must be a whole number"):
            threads.thread_count()
