"""What the tests of the Pallas kernels share."""

import contextlib
import importlib.util
import sys

import jax
import jax.experimental.pallas
import jax.numpy as jnp
import numpy as np
import pytest

from jdl._backend import pallas
from jdl_kernels import families
from jdl_kernels.geometry import Geometry
from jdl_kernels.layers import Convolution, Target
from tests import oracles
from tests.support import normal

_TRITON = "jax.experimental.pallas.triton"
HAS_MOSAIC = jax.__version_info__ >= (0, 11, 2)
HAS_TRITON = importlib.util.find_spec(_TRITON) is not None
# The tests of a family that this JAX lacks are not collected, since CI allows no skips.
GPU_FAMILIES = ["mosaic"] * HAS_MOSAIC + ["triton"] * HAS_TRITON
FAMILIES = [*GPU_FAMILIES, "tpu"]
CPU = Target("cpu")


def only_if(condition):
    """A decorator that keeps a test from being collected unless the condition holds."""
    return lambda test: test if condition else None


@contextlib.contextmanager
def without_triton():
    """Makes JAX's Triton module fail to import, as it does from jax 0.12.2 on."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, _TRITON, None)
        patch.delattr(jax.experimental.pallas, "triton", raising=False)
        for name in [name for name in sys.modules if name.startswith("jdl_kernels.gpu.triton")]:
            patch.delitem(sys.modules, name)
        yield


@contextlib.contextmanager
def interpreting(family):
    """Makes the ops interpret that family, if any. The Mosaic kernels must manage without Triton."""
    with contextlib.ExitStack() as stack:
        if family:
            stack.enter_context(pallas.interpreted(family))
        if family == "mosaic":
            stack.enter_context(without_triton())
        yield


def conv(x, size, filters, stride=1, groups=1, activation="leaky", residual=False, dtype="float32"):
    """A layer with "same" padding. In float32 it asks for exact products."""
    geometry = Geometry((stride, stride), ((size // 2,) * 2,) * 2, (1, 1), groups)
    kernel = (size, size, x[3] // groups, filters)
    return Convolution(x, kernel, dtype, geometry, activation, residual, exact=dtype == "float32")


def operands_of(layer):
    arrays = [normal(seed, *shape) for seed, shape in enumerate(layer.operands)]
    if len(arrays) > 1:
        arrays[1] /= np.sqrt(arrays[1][..., 0].size)
    return [array.astype(jnp.dtype(layer.dtype)) for array in arrays]


def expected(layer, operands):
    x, kernel, bias, *residual = (array.astype(float) for array in operands)
    return sum(residual, oracles.conv(x, kernel, bias, *layer.geometry, layer.activation))


def run(family, layer, operands, tiles=None, target=CPU):
    assert families.why_unsupported(family, layer, target) is None

    def function(*arrays):
        return families.run(families.Choice(family, tiles), layer, target, *arrays)

    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})(*operands)  # compiles sooner
