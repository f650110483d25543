"""Exports of code that jdl has never seen."""

import jax
import jax.numpy as jnp
import onnx
import pytest
from flax import nnx
from jax import lax

import jdl
from jdl._graph.nodes import activate
from jdl.export import _equations
from tests.export.runtimes import in_onnx_runtime
from tests.support import SMALL_CFG, assert_close, normal, randomised

SHAPE = (4, 6, 3)


def attention(x):
    tokens = x.reshape(len(x), 24, 3)
    return jax.nn.softmax(tokens @ tokens.mT) @ tokens @ normal(1, 3, 5)


def with_coordinates(x):
    return jnp.concatenate([x, jnp.broadcast_to(jnp.arange(6.0)[None, None, :, None], (*x.shape[:3], 1))], -1)


FUNCTIONS = {
    "identity twice": lambda x: {"a": x, "b": x, "c": jnp.zeros_like(x)},
    "smooth": lambda x: [jax.nn.gelu(x, approximate=False), jax.nn.softplus(x), jax.nn.selu(x), lax.rsqrt(x**2 + 1)],
    "steps": lambda x: [jnp.round(x * 3), x % 0.7, jnp.sign(x), lax.clamp(-0.5, x, 0.5), (x > 0).astype("f4")],
    "statistics": lambda x: [jax.nn.standardize(x, (1, 2)), x.min(2), x.prod(-1), x.sum((1, 2, 3))],
    "attention": attention,
    "coordinates": with_coordinates,
    "constant spread": lambda x: x.mean((1, 2), keepdims=True) + jnp.ones_like(x),
    "resize": lambda x: [jax.image.resize(x, (len(x), 7, 9, 3), kind) for kind in ("bilinear", "nearest")],
    "indexing": lambda x: [x[:, ::-1], x[..., [2, 0]], x[:, 1, ::2], x[:, [0, 1], [3, 2]], jnp.roll(x, 1, 2)],
    "updates": lambda x: [x.at[:, 1:3, ::2].set(x[:, :2, :3]), x.at[..., 0].add(1.0)],
    "regrouping": lambda x: [jnp.stack(jnp.split(x, 2, 2), 1), jnp.tile(x, (1, 1, 2, 1)), *jnp.unstack(x, axis=3)],
    "padding": lambda x: [jnp.pad(x, [(0, 0), (1, 2), (2, 0), (0, 0)], mode) for mode in ("constant", "reflect")],
    "pools": lambda x: [nnx.avg_pool(x, (3, 2), (2, 1), "SAME"), nnx.max_pool(x[:, 0], (2,), (2,))],
    "3-d": lambda x: jdl.ops.conv3d(x[..., None], normal(1, 3, 2, 3, 1, 2), strides=(1, 2, 1)),
    "transposed": lambda x: lax.conv_transpose(x, normal(1, 3, 4, 3, 2), (2, 2), "SAME"),
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.exhaustive
def test_a_function_matches_at_another_batch(tmp_path, name):
    function = FUNCTIONS[name]
    x = normal(0, 3, *SHAPE)
    jdl.export_onnx(function, tmp_path / "a.onnx", input_shape=SHAPE, dynamic_batch=True)
    wanted = jax.tree.leaves(jax.jit(function)(x))
    for got, want in zip(in_onnx_runtime(tmp_path / "a.onnx", x), wanted, strict=True):
        assert_close(got, want)


def test_indexing_along_one_axis_stores_one_index_for_each_place_on_it(tmp_path):
    jdl.export_onnx(lambda x: x[..., [2, 0]], tmp_path / "a.onnx", input_shape=SHAPE)
    graph = onnx.load(tmp_path / "a.onnx").graph
    assert [node.op_type for node in graph.node] == ["Gather"]
    assert [onnx.numpy_helper.to_array(each).tolist() for each in graph.initializer] == [[2, 0]]


def test_a_module_in_training_mode_is_exported_in_eval_mode_and_left_alone(tmp_path):
    block = randomised(jdl.nn.ConvBlock(3, 5, 3, activation="mish", rngs=nnx.Rngs(0)))
    x = normal(0, 1, *SHAPE)
    jdl.export_onnx(block, tmp_path / "a.onnx", input_shape=SHAPE)
    assert not block.norm.use_running_average
    block.eval()
    assert_close(in_onnx_runtime(tmp_path / "a.onnx", x)[0], block(x))


@pytest.mark.exhaustive
def test_ssd300(tmp_path):
    model = jdl.ssd.SSD300(3, variant="torchvision", rngs=nnx.Rngs(0))
    x = 50 * normal(0, 1, 300, 300, 3)
    jdl.export_onnx(model, tmp_path / "a.onnx")
    wanted = model.detector_spec.decode(jdl.for_inference(model)(x), (300, 300))
    for got, want in zip(in_onnx_runtime(tmp_path / "a.onnx", x), wanted, strict=True):
        assert_close(got, want, 1e-4)


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda x: lax.sort(x), {}, r"'sort', called in .*test_functions.py, line \d+, cannot be exported"),
        (lambda x: x - x.mean(0, keepdims=True), {"dynamic_batch": True}, "differs from jdl's by .* at batch 2"),
        (lambda x: x[::-1], {"dynamic_batch": True}, "moves numbers between images"),
        (lambda x: x / 0, {}, "the model itself gives NaN or infinity"),
        (jnp.abs, {"outputs": "boxes"}, "no detection head"),
        (jnp.abs, {"input_shape": None}, "has no input shape of its own; give input_shape="),
        (jnp.abs, {"input_shape": (4, 6)}, r"input_shape must be \(height, width, channels\)"),
        (jnp.abs, {"input_shape": (10**5, 10**4, 1)}, "over the limit"),
    ],
)
def test_a_failure_says_why_and_leaves_the_old_file(tmp_path, function, options, message):
    jdl.export_onnx(lambda x: x + 1, tmp_path / "a.onnx", input_shape=SHAPE)
    old = (tmp_path / "a.onnx").read_bytes()
    with pytest.raises(jdl.JdlError, match=message):
        jdl.export_onnx(function, tmp_path / "a.onnx", **{"input_shape": SHAPE} | options)
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [old]


def test_pixels_do_not_hide_wrong_scores_in_one_table(tmp_path, monkeypatch):
    def table(x):
        rows = x.reshape(1, -1, x.shape[3])
        return jnp.concatenate([100 * rows, 1e-4 * jnp.sin(rows)], 2)

    monkeypatch.setitem(_equations.OPERATORS, "sin", _equations.OPERATORS["cos"])
    with pytest.raises(jdl.JdlError, match="output_0 in ONNX Runtime differs"):
        jdl.export_onnx(table, tmp_path / "a.onnx", input_shape=SHAPE)


def test_a_wrong_translation_is_caught(tmp_path, monkeypatch):
    monkeypatch.setitem(activate._IN_ONNX, "leaky", lambda graph, x: graph.add("LeakyRelu", x, alpha=0.09))
    with pytest.raises(jdl.JdlError, match="nothing was written, as output_0 in ONNX Runtime differs"):
        jdl.export_onnx(jdl.darknet.load(SMALL_CFG), tmp_path / "a.onnx", outputs="raw", input_shape=(32, 48))
    assert not list(tmp_path.iterdir())
