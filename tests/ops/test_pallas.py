"""How the ops reach the Pallas kernels: by name, by the table of wins, on each platform and in a predictor."""

import functools
import json
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jdl
from jdl import nn, ops
from jdl._backend import dispatch, pallas, wins
from jdl._backend.convolution import convolve
from jdl._graph.fusion import fold_batch_norm, fuse
from jdl._graph.nodes import Conv, Reorg
from jdl._graph.recognition import recognise
from jdl._graph.tracing import Snapshot
from jdl.darknet._network import output_layers
from jdl_kernels import gpu, tpu
from tests import oracles
from tests.support import DATA, REFERENCE, assert_close, needs_reference, normal, randomised

X, KERNEL, BIAS = normal(0, 4, 6, 10, 4), normal(1, 3, 3, 4, 8), normal(2, 8)
WANT = oracles.conv(X, KERNEL, BIAS, padding=1, activation="leaky")
LAYER = "conv float32 4x6x10x4 by 3x3x4x8 pad 1x1x1x1 leaky exact"


@pytest.fixture(autouse=True)
def _full_float32():
    with jax.default_matmul_precision("highest"):
        yield


@pytest.fixture(params=["gpu", "tpu"])
def platform(request):
    with pallas.interpreted(request.param):
        yield request.param


@pytest.fixture
def launches(monkeypatch):
    """The platform, the layer and the tiles of each kernel that is lowered."""
    seen = []

    def record(name, run, layer, *operands, **options):
        seen.append((name, layer, options["tiles"]))
        return run(layer, *operands, **options)

    for name, kernels in {"gpu": gpu, "tpu": tpu}.items():
        monkeypatch.setattr(kernels, "run", functools.partial(record, name, kernels.run))
    monkeypatch.setattr(pallas.pallas_p, "impl", dispatch.eager_rule(pallas.pallas_p, "call"))  # nothing cached
    return seen


def conv(implementation="pallas", activation="leaky"):
    return functools.partial(ops.conv2d, activation=activation, implementation=implementation)


def test_a_cpu_interprets_the_kernels_that_the_tests_choose(platform, launches):
    assert_close(conv()(X, KERNEL, BIAS), WANT)
    assert [(name, str(layer)) for name, layer, _ in launches] == [(platform, LAYER)]


def test_the_tpu_kernels_lower_through_mosaic():
    def model(x):
        x = ops.reorg(conv()(x, KERNEL, BIAS), 2, layout="reorg", implementation="pallas")
        return ops.conv2d(x, normal(0, 3, 3, 1, 32), feature_group_count=32, implementation="pallas")

    assert jax.jit(model).trace(X).lower(lowering_platforms=("tpu",)).as_text().count("@tpu_custom_call") == 3


def test_a_named_kernel_that_cannot_run_says_why():
    with jax.enable_x64(), pytest.raises(jdl.JdlError, match=r"conv2d: .*'pallas' cannot run: .* not float64"):
        conv()(X.astype(float), KERNEL)
    with pytest.raises(jdl.JdlError, match=r"conv3d: .*two-dimensional"):
        ops.conv3d(X[None], KERNEL[None], implementation="pallas")
    with pytest.raises(jdl.JdlError, match=r"reorg: .*not bool"):
        ops.reorg(X > 0, 2, layout="reorg", implementation="pallas")
    with pytest.raises(jdl.JdlError, match="for NVIDIA GPUs and TPUs"):
        jax.jit(conv()).trace(X, KERNEL).lower(lowering_platforms=("rocm",))
    with pytest.raises(jdl.JdlError, match="index with 32 bits"):  # only once vmap has enlarged the batch
        jax.jit(jax.vmap(conv(), (0, None))).lower(jax.ShapeDtypeStruct((1 << 21, *X.shape), X.dtype), KERNEL)


def test_float32_under_x64(platform):
    with jax.enable_x64():
        assert_close(conv()(X, KERNEL, BIAS), WANT)
        assert_close(ops.reorg(X, 2, layout="reorg", implementation="pallas"), oracles.reorg(X, 2, "reorg"))


@pytest.mark.parametrize(
    ("platform", "activation"),
    [("gpu", "mish"), ("tpu", "tanh")],
    ids=["in the kernel", "after it"],
    indirect=["platform"],
)
def test_a_residual_under_every_transform(platform, activation):
    def block(implementation, x, residual):
        return convolve("conv2d", "HW", x, KERNEL, BIAS, 1, 1, 1, 1, activation, None, implementation, residual)

    function, residual = functools.partial(block, "pallas"), normal(3, *WANT.shape)
    bare = oracles.conv(X, KERNEL, BIAS, padding=1, activation=activation)
    stacked = np.stack([residual, -residual])
    assert_close(jax.jit(jax.vmap(function))(np.stack([X, X]), stacked), bare + stacked)
    assert_close(jax.jit(jax.vmap(function, (None, 0)))(X, stacked), bare + stacked)
    got, want = (
        jax.jit(jax.grad(lambda *args, each=each: jnp.sin(block(each, *args)).sum(), (0, 1)))(X, residual)
        for each in ("pallas", "xla")
    )
    jax.tree.map(functools.partial(assert_close, tolerance=1e-4), got, want)
    for kind in (AxisType.Auto, AxisType.Explicit):
        mesh = jax.make_mesh((4,), ("batch",), (kind,))
        arguments = jax.device_put([X, residual], NamedSharding(mesh, PartitionSpec("batch")))
        with jax.set_mesh(mesh):
            compiled = jax.jit(function).lower(*arguments).compile()
        assert "all-gather" not in compiled.as_text()
        assert_close(compiled(*arguments), bare + residual)


def test_the_table_holds_only_wins_on_accelerators():
    assert "cpu" not in wins.table()
    assert all(win["pallas_us"] < win["xla_us"] for wins in wins.table().values() for win in wins.values())


@pytest.mark.parametrize(
    ("text", "cause"), [("{", "not valid JSON"), ('{"version": 2, "devices": {}}', "of version 1")]
)
def test_a_table_in_another_format_is_refused(tmp_path, text, cause):
    (tmp_path / "wins.json").write_text(text)
    with pytest.raises(jdl.JdlError, match=f"wins.json.*{cause}"):
        wins.read(tmp_path / "wins.json")


@pytest.fixture
def winning(monkeypatch):
    won = {LAYER: {"tiles": [128, 16, 16, 8, 2]}, "reorg3d float32 4x6x10x8 stride 2": {"tiles": [512]}}
    won[LAYER.replace("leaky", "linear")] = won[LAYER]
    monkeypatch.setattr(wins, "table", lambda: {"cpu": won, "another device": {}})


def test_the_default_takes_pallas_only_where_it_won_and_with_the_tiles_that_won(winning, launches):
    default = jax.jit(conv(None))
    assert_close(default(X[:2], KERNEL, BIAS), WANT[:2])
    assert_close(jax.vmap(default, (0, None, None))(np.stack([X, X]), KERNEL, BIAS), [WANT, WANT])
    assert_close(jax.export.export(default)(X, KERNEL, BIAS).call(X, KERNEL, BIAS), WANT)
    assert_close(conv("xla")(X, KERNEL, BIAS), WANT)
    assert not launches
    assert_close(default(X, KERNEL, BIAS), WANT)
    assert [tiles for _, _, tiles in launches] == [(128, 16, 16, 8, 2)]


def test_a_model_that_took_pallas_from_the_table_is_still_folded(winning, monkeypatch):
    model = randomised(nnx.Sequential(nn.ConvBlock(4, 8, 3, rngs=nnx.Rngs(0)), nn.Reorg(2, layout="reorg3d")))
    model.eval()
    with monkeypatch.context() as patch:
        patch.setattr(dispatch, "default_platform", lambda: "gpu")
        traced = Snapshot(model).flatten(jax.ShapeDtypeStruct(X.shape, X.dtype))
    assert [node.op.name for node in traced.nodes].count("jdl_pallas") == 2
    plan = fuse(fold_batch_norm(recognise(traced)))
    assert [type(node.op) for node in plan.nodes] == [Conv, Reorg]
    assert_close(plan.run(X)[0], model(X))


def test_a_predictor_runs_each_convolution_and_reorg_through_the_kernels(launches):
    def block(*sizes, **options):
        return nn.ConvBlock(*sizes, implementation="xla", rngs=nnx.Rngs(0), **options)

    inner = [block(8, 8, 3, feature_group_count=8), block(8, 8, 1, activation="mish")]
    reorgs = [nn.Reorg(2, layout="reorg"), nn.Reorg(2, layout="reorg3d", inverse=True)]
    model = randomised(nnx.Sequential(block(4, 8, 3), nn.MergeSum([], inner), *reorgs))
    model.eval()
    assert_close(jdl.for_inference(model, implementation="pallas")(X), jdl.for_inference(model)(X))
    assert [getattr(layer, "residual", "reorg") for _, layer, _ in launches] == [False, False, True, "reorg", "reorg"]


@pytest.mark.parametrize("implementation", ["xla", "pallas", None])
def test_bfloat16_inference(implementation):
    case, x = DATA / "layers" / "yolo-mask", normal(0, 1, 16, 24, 3)
    model = jdl.darknet.load(case / "net.cfg", case / "net.weights")
    predictor = jdl.for_inference(model, implementation=implementation, dtype=jnp.bfloat16)
    [got], [want] = predictor(x), jdl.for_inference(model)(x)
    assert got.dtype == np.float32
    assert np.abs(got - want).max() > 2**-12, "nothing was rounded"
    assert_close(got, want, 2**-6)


def test_layers_that_are_not_recognised_keep_their_dtype():
    def model(x):
        y = ops.conv2d(x, KERNEL, BIAS, activation="leaky")
        return y, ops.conv2d(y / 3 + 1000 - 1000, np.eye(8, dtype=np.float32)[None, None])

    y, third = jdl.for_inference(model, dtype="bfloat16")(X)
    assert_close(third, y / 3, 2**-7)
    for wrong in (jnp.int8, "half precision"):
        with pytest.raises(jdl.JdlError, match="for_inference: unknown dtype"):
            jdl.for_inference(model, dtype=wrong)


@needs_reference
@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["yolov4-tiny", "yolov2"])
def test_seeded_networks_give_darknets_results(name, tmp_path):
    folder = REFERENCE / "seeded" / name
    command = [sys.executable, REFERENCE / "seeded_weights.py", folder / "segments.json", tmp_path / "weights"]
    subprocess.run(command, check=True)
    model = jdl.darknet.load(REFERENCE / json.loads((folder / "case.json").read_text())["cfg"], tmp_path / "weights")
    (tmp_path / "weights").unlink()
    darknet = np.load(folder / "expected.npz")
    for platform in ("gpu", "tpu"):
        with pallas.interpreted(platform):
            raw = jdl.for_inference(model, implementation="pallas")(darknet["input"])
        for index, got in zip(output_layers(model._config), raw, strict=True):
            want = darknet.get(f"layer_{index + 1}_unflattened", darknet[f"layer_{index + 1}"])
            assert_close(jax.jit(model.layers[index + 1])(got), want, 1e-4, platform)
