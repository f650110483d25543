import json
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

import jdl
from jdl._modules import tensors
from tests.training.scenes import Tiny


class Counter(nnx.Variable):
    pass


class Stateful(nnx.Module):
    def __init__(self, seed, dropout=True):
        self.scale = nnx.Param(jnp.full(3, seed, jnp.bfloat16))
        self.again = self.scale
        self.count = Counter(jnp.int32(2**24 + 1 + seed))
        self.range = nnx.Variable({"low": jnp.float32(-np.inf), "high": jnp.float32(seed)})
        self.mask = jnp.arange(6).reshape(2, 3) > seed
        self.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(seed) if dropout else None)


def contents(module):
    def listed(leaf):
        is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        return leaf.dtype, (jax.random.key_data(leaf) if is_key else leaf).tolist()

    return list(map(listed, jax.tree.leaves(nnx.state(module))))


def test_every_kind_of_variable_comes_back(tmp_path):
    tensors.save(Stateful(2), tmp_path / "a.safetensors")
    jdl.training.restore(module := Stateful(1), tmp_path / "a.safetensors")
    assert contents(module) == contents(Stateful(2))
    jdl.training.restore(module := Stateful(1, dropout=False), tmp_path / "a.safetensors")
    assert contents(module) == contents(Stateful(2, dropout=False))
    module.more = Counter(jnp.zeros(2))
    with pytest.raises(jdl.WeightsError, match=r"more is absent in the file, but \(2,\) in the model"):
        jdl.training.restore(module, tmp_path / "a.safetensors")


def test_what_a_file_of_the_first_format_lacks_is_named(tmp_path):
    safetensors.numpy.save_file({"again": np.float32([4, 5, 6])}, tmp_path / "a.safetensors", {"jdl_format": "1"})
    with pytest.warns(jdl.JdlWarning, match="keep the values they have: count, mask, range.high, range.low$"):
        jdl.training.restore(module := Stateful(1), tmp_path / "a.safetensors")
    assert module.scale[...].tolist() == [4, 5, 6]


def test_names_are_checked_before_any_tensor_is_read(tmp_path):
    safetensors.numpy.save_file({"other": np.zeros(1 << 24, np.float32)}, tmp_path / "a.safetensors")
    module = jdl.nn.L2Normalize(2)
    tracemalloc.start()
    with pytest.raises(jdl.WeightsError, match=r"other is .* in the file, but absent in the model"):
        jdl.training.restore(module, tmp_path / "a.safetensors")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 24


def test_a_file_of_the_second_format_gives_the_spec_that_its_architecture_held(tmp_path):
    model = Tiny()
    arrays = {each.name: np.asarray(each.value) for each in tensors._entries(nnx.state(model))}
    facts = {"architecture": {"kind": "YOLOv8", "spec": {"input_shape": [16, 8, 3]}}, "names": ["a", "b", "c"]}
    metadata = {"jdl_format": "2", "jdl_random_state": "[]", "jdl_model": json.dumps(facts)}
    safetensors.numpy.save_file(arrays, tmp_path / "a.safetensors", metadata)
    jdl.training.restore(model, tmp_path / "a.safetensors")
    assert (model.detector_spec.input_shape, model.class_names) == ((16, 8, 3), ("a", "b", "c"))
    assert model.block.norm.use_running_average
