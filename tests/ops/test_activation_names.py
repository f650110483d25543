import numpy as np
import pytest
from flax import nnx

import jdl
from tests import oracles
from tests.support import FAULTS, assert_close, normal, write_cfg

X = 3 * normal(0, 1, 4, 6, 3)
MEANINGS = {
    "silu SiLU Swish": oracles.ACTIVATIONS["swish"],
    "sigmoid Sigmoid": oracles.ACTIVATIONS["logistic"],
    "leaky_relu LeakyReLU leaky-relu lrelu": lambda x: np.maximum(x, 0.01 * x),
    "hard_swish hardswish h_swish hswish h-swish hard_silu": lambda x: x * np.clip(x + 3, 0, 6) / 6,
    "hard_sigmoid Hardsigmoid h_sigmoid hsigmoid": lambda x: np.clip(x + 3, 0, 6) / 6,
    "hard_tanh hardtanh": lambda x: np.clip(x, -1, 1),
    "identity": lambda x: x,
}


@pytest.mark.parametrize("names", MEANINGS)
def test_the_usual_names_in_functions_modules_and_predictors(names):
    for name in names.split():
        assert_close(jdl.ops.activate(X, name), MEANINGS[names](X))
    block = jdl.nn.ConvBlock(3, 5, 1, batch_norm=False, activation=name, rngs=nnx.Rngs(0))
    want = MEANINGS[names](oracles.conv(X, np.asarray(block.kernel[...])))
    assert_close(jdl.ops.conv2d(X, block.kernel[...], activation=name), want)
    assert_close(block(X), want)
    assert_close(jdl.for_inference(block)(X), want)


@pytest.mark.parametrize(("file", "name"), [("a.cfg", "silu"), ("b.cfg", "h_swish")])
def test_a_cfg_runs_them_and_says_that_darknet_would_not(file, name, tmp_path):
    with pytest.warns(jdl.JdlWarning, match="line 10: Darknet would not know .* would run relu"):
        model = jdl.darknet.load(FAULTS / "activation-suggestion" / file)
    linear = oracles.conv(X, np.asarray(model.layers[0].kernel[...])) / np.sqrt(1 + 1e-5)
    [meaning] = (function for names, function in MEANINGS.items() if name in names.split())
    assert_close(model(X)[0], meaning(linear))
    assert jdl.export_onnx(model, tmp_path / "net.onnx") < 1e-5


@pytest.mark.parametrize("name", "celu prelu rrelu relu1 geglu swiglu smish softplus log_sigmoid tanhshrink".split())
def test_a_different_function_is_never_suggested(name, tmp_path):
    for attempt in (
        lambda: jdl.ops.activate(X, name),
        lambda: jdl.darknet.load(write_cfg(tmp_path, f"[conv]\nactivation={name}")),
    ):
        with pytest.raises(jdl.JdlError, match=f"unknown activation '{name}'; the choices are elu, "):
            attempt()
