"""How many threads jdl works with."""

import contextlib
import functools
import math
import os
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")
_QUOTA_FILES = [["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]]  # of cgroups 2 and 1


class ThreadSettingError(ValueError):
    pass


def thread_count() -> int:
    """Returns JDL_THREADS, or else the number of cores that this process may use. It is never more than the latter."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    wanted = os.environ.get("JDL_THREADS", "")
    if not wanted:
        return min(cores, quota(_CGROUP) or cores)
    if not wanted.isdecimal() or not int(wanted):
        raise ThreadSettingError(f"JDL_THREADS must be a whole number of at least 1, not {wanted!r}")
    return min(cores, int(wanted))


@functools.cache
def quota(cgroup: Path) -> int | None:
    """Returns the whole cores in a container's limit, if it has one. Threads spin, so one more would be throttled."""
    for names in _QUOTA_FILES:
        with contextlib.suppress(OSError, ValueError):  # With no limit, the time is "max" or -1.
            time, period = map(int, " ".join((cgroup / name).read_text("ascii") for name in names).split())
            if time > 0:
                return max(1, math.floor(time / period))
    return None
