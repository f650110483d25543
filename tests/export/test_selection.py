"""Exports of functions that choose by value and index with the result, and of the resampling ops."""

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from jax import lax

import jdl
from jdl import ops
from jdl.export import _equations, _selection
from tests.export.runtimes import in_onnx_runtime
from tests.support import assert_close, normal

SHAPE = (4, 6, 5)


def cells(x):
    return x.reshape(len(x), 24, 5)


def wild(x):
    """Three indices for each image, from far below 0 to far above 24."""
    return (x[:, 0, :3, 0] * 30).astype(int)


def floor_division(x):
    a = (x * 20).astype(int)
    b = jnp.where(a[..., :1] % 2 == 0, 3, -4)
    return [a // 7, a % 7, a // b, a % b]


FUNCTIONS = {
    "top-k with ties": lambda x: [*lax.top_k(jnp.floor(cells(x)), 3), *lax.top_k(x, 2, axis=2)],
    "argmax": lambda x: [x.argmax(3), jnp.round(x).argmin(1), (x > 0).argmax(2), jax.nn.one_hot(x.argmax(3), 5)],
    "floor division": floor_division,
    "along an axis": lambda x: [
        jnp.take_along_axis(cells(x), wild(x)[..., None], 1, mode="fill", fill_value=7),
        jnp.take_along_axis(cells(x) > 0, wild(x)[..., None], 1),
        jnp.take_along_axis(x, x.argmax(2, keepdims=True), 2),
    ],
    "from a table": lambda x: [
        jnp.asarray(normal(1, 24, 4))[wild(x)],
        jnp.take(normal(1, 2, 24), wild(x), 1, mode="wrap").swapaxes(0, 1),
    ],
    "by image number": lambda x: cells(x)[jnp.arange(len(x))[:, None], wild(x)],
    "under vmap": lambda x: jax.vmap(
        lambda image, at: [image[at, at // 2], image[at, 1:4, :2], lax.dynamic_slice_in_dim(image, at[0], 2, 1)]
    )(x, wild(x) // 5),
    "a head with no NMS": lambda x: ops.top_detections(cells(x)[..., :4], cells(x), max_detections=30),
    "resize": lambda x: [
        ops.resize(x, (7, 5), rule="pytorch"),
        ops.resize(x, (3, 11), method="bilinear", rule="pytorch_align_corners"),
    ],
    "transposed convolution": lambda x: [
        ops.conv_transpose2d(x, normal(1, 3, 3, 5, 2), normal(2, 2), strides=2, padding=1, output_padding=1),
        ops.conv_transpose2d(x, normal(1, 2, 4, 1, 10), strides=(3, 2), feature_group_count=5, activation="relu"),
    ],
    "average pools": lambda x: [
        ops.avg_pool(x, 3, strides=2, padding=1, ceil_mode=True, count_padding=each) for each in (False, True)
    ],
}
QUICK = ("a head with no NMS", "argmax", "by image number", "resize", "transposed convolution", "average pools")


def assert_exports(path, function, x, **options):
    jdl.export_onnx(function, path, input_shape=SHAPE, **options)
    for got, want in zip(in_onnx_runtime(path, x), jax.tree.leaves(jax.jit(function)(x)), strict=True):
        assert got.dtype == want.dtype
        assert_close(got, want)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else [pytest.mark.exhaustive]) for name in FUNCTIONS]
)
def test_a_function_matches_at_a_larger_batch_than_was_traced(tmp_path, name):
    assert_exports(tmp_path / "a.onnx", FUNCTIONS[name], normal(0, 40, *SHAPE), dynamic_batch=True)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_matches_at_a_fixed_batch(tmp_path, name):
    assert_exports(tmp_path / "a.onnx", FUNCTIONS[name], normal(0, 1, *SHAPE))


def test_one_computed_index(tmp_path):
    assert_exports(tmp_path / "a.onnx", lambda x: x[:, :, x[0, 0, :, 0].argmax()], normal(0, 1, *SHAPE))


@pytest.mark.parametrize("function", [lambda x: lax.top_k(x.ravel(), 2), lambda x: jnp.take(x, wild(x)[:, 0], 0)])
def test_choosing_among_the_images_needs_a_fixed_batch(tmp_path, function):
    with pytest.raises(jdl.JdlError, match="chooses among the images"):
        jdl.export_onnx(function, tmp_path / "a.onnx", input_shape=SHAPE, dynamic_batch=True)


def shaken_by(amount):
    """A translation of top-k whose runtime sees scores that are off by up to `amount`."""

    def translate(graph, node, params):
        [scores] = node.inputs
        shaken = type(scores)(scores.shape, scores.dtype)
        noise = np.linspace(0, amount, scores.shape[1], dtype=np.float32)
        graph.set(shaken, graph.add("Add", graph.get(scores, (0, 1)), noise), (0, 1))
        _selection.top_k(graph, node._replace(inputs=(shaken,)), params)

    return translate


def best_cells(x):
    scores = jnp.round(cells(x)[..., 0])  # about half of them tie for the first place
    return jnp.take_along_axis(cells(x), lax.top_k(scores, 4)[1][..., None], 1), x.argmax(3)


def test_a_tie_that_the_runtime_breaks_another_way_is_no_error(tmp_path, monkeypatch):
    monkeypatch.setitem(_equations.OPERATORS, "top_k", shaken_by(1e-5))
    assert jdl.export_onnx(best_cells, tmp_path / "a.onnx", input_shape=SHAPE, dynamic_batch=True) < 1e-6
    assert len(onnx.load(tmp_path / "a.onnx").graph.output) == 2


def test_a_worse_choice_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setitem(_equations.OPERATORS, "top_k", shaken_by(100))
    with pytest.raises(jdl.JdlError, match="output_0 in ONNX Runtime differs"):
        jdl.export_onnx(best_cells, tmp_path / "a.onnx", input_shape=SHAPE)


def test_a_tie_does_not_hide_another_mistake(tmp_path, monkeypatch):
    monkeypatch.setitem(_equations.OPERATORS, "top_k", shaken_by(1e-5))
    monkeypatch.setitem(_equations.OPERATORS, "sin", _equations.OPERATORS["cos"])
    with pytest.raises(jdl.JdlError, match="output_0 in ONNX Runtime differs"):
        jdl.export_onnx(lambda x: jnp.sin(best_cells(x)[0]), tmp_path / "a.onnx", input_shape=SHAPE)
