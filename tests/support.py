"""What many tests share."""

import os
import struct
from pathlib import Path

import numpy as np
import pytest

from jdl_kernels import cpu

ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests" / "data"
FAULTS = DATA / "faults"
SMALL_CFG = DATA / "small.cfg"
REFERENCE = Path(os.environ.get("JDL_REFERENCE", ROOT.parent / "shared" / "reference"))

needs_reference = pytest.mark.skipif(
    not REFERENCE.is_dir(), reason="other people's models are not in the repository; set JDL_REFERENCE"
)
needs_kernels = pytest.mark.skipif(cpu.unavailable() is not None, reason=str(cpu.unavailable()))
IMPLEMENTATIONS = ["xla", pytest.param("native", marks=needs_kernels)]


def assert_close(got, want, tolerance=2e-5, note=""):
    """|got - want| <= tolerance * (1 + |want|), with equal shapes and no NaN."""
    got, want = np.asarray(got).astype(float), np.asarray(want).astype(float)
    assert got.shape == want.shape, note
    np.testing.assert_allclose(got, want, tolerance, tolerance, equal_nan=False, err_msg=note)


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def write_cfg(folder, layers, height=6, width=10, channels=3):
    """The first line of `layers` is line 5 of the file."""
    path = folder / "net.cfg"
    path.write_text(f"[net]\nheight={height}\nwidth={width}\nchannels={channels}\n{layers}\n", "utf-8")
    return path


def write_weights(folder, *arrays, header=None):
    path = folder / "net.weights"
    values = b"".join(np.asarray(array, "<f4").tobytes() for array in arrays)
    path.write_bytes((header or struct.pack("<iiiq", 0, 2, 0, 0)) + values)
    return path


def randomised(module, seed=0):
    """Gives every vector a value that matters: fresh batch norm is the identity, and hides mistakes."""
    import jax.numpy as jnp
    from flax import nnx

    generator = np.random.default_rng(seed)
    for path, node in nnx.iter_graph(module):
        if isinstance(node, nnx.Param | nnx.BatchStat) and node.ndim == 1:
            low, high = (0.5, 1.5) if path[-1] in ("var", "scale") else (-0.5, 0.5)
            node[...] = jnp.asarray(generator.uniform(low, high, node.shape), node.dtype)
    return module
