"""Has the C library keep the memory that a training step frees."""

import ctypes
import importlib.metadata
import importlib.util
import platform
import sys

# The options' numbers in glibc's malloc.h.
_TRIM_THRESHOLD = -1
_MMAP_MAX = -4
_ARENA_MAX = -8


def keep_freed_memory() -> None:
    """On a CPU, XLA allocates a step's temporaries afresh, and the system would map and zero them every time.

    This changes the whole process, so it is for the command alone. It must come before JAX starts its threads.
    """
    has_accelerator = importlib.metadata.entry_points(group="jax_plugins") or importlib.util.find_spec("libtpu")
    if "jax" in sys.modules or has_accelerator or platform.libc_ver()[0] != "glibc":
        return
    # Only the first arena can hold blocks of over 64 MiB.
    for option, value in {_ARENA_MAX: 1, _MMAP_MAX: 0, _TRIM_THRESHOLD: -1}.items():
        ctypes.CDLL(None).mallopt(option, value)
