"""Settings for the tests and for the examples in docstrings."""

import dataclasses
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

import jdl
from tests.support import REFERENCE, needs_reference

# The suite is written for four CPU devices, also where JAX sees a GPU. benchmarks/accelerator_benchmark.py checks one.
os.environ["JAX_PLATFORMS"] = "cpu"  # for the processes that tests start
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# Hypothesis also draws on the constants in whichever of jdl's modules a process has imported so far. Seeded examples
# would then change with the order of the tests.
providers._get_local_constants = lambda: providers._local_constants

collect_ignore = ["tests/fuzz/guided.py"]  # a script, which needs atheris


@pytest.fixture(autouse=True)
def _cache_of_its_own(tmp_path_factory, monkeypatch):
    """The command line sets variables for JAX, which must not reach the next test's processes."""
    monkeypatch.setenv("JDL_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", "")


@pytest.fixture(autouse=True)
def _names_in_examples(request, doctest_namespace):
    if isinstance(request.node, pytest.DoctestItem):
        doctest_namespace.update(jdl=jdl, jax=jax, jnp=jnp, np=np, nnx=nnx, dataclasses=dataclasses)
        doctest_namespace["tmp_path"] = request.getfixturevalue("tmp_path")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """In CI everything that a test needs must be there, except other people's data, which no clone has."""
    report = yield
    lacks_reference = not REFERENCE.is_dir() and needs_reference.mark in item.iter_markers()
    if report.skipped and os.environ.get("JDL_NO_SKIPS") and not lacks_reference:
        report.outcome = "failed"
        report.longrepr = f"JDL_NO_SKIPS is set: {report.longrepr}"
    return report
