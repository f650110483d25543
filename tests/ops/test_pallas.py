"""How the ops reach the Pallas kernels: by name, by the table of wins, on each platform and in a predictor."""

import functools
import json
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jdl
from jdl import nn, ops
from jdl._backend import conv_primitive, dispatch, reorg_primitive, wins
from jdl._backend.convolution import convolve
from jdl._graph.fusion import fuse
from jdl._graph.nodes import Conv, Reorg
from jdl._graph.tracing import trace
from jdl_kernels import families
from tests import oracles
from tests.pallas_support import (
    FAMILIES,
    GPU_FAMILIES,
    HAS_MOSAIC,
    HAS_TRITON,
    interpreting,
    only_if,
    without_triton,
)
from tests.support import DATA, assert_close, normal, randomised

X = normal(0, 4, 6, 10, 4)
KERNEL = normal(1, 3, 3, 4, 8)
BIAS = normal(2, 8)
WANT = oracles.conv(X, KERNEL, BIAS, padding=1, activation="leaky")
LAYER = "conv float32 4x6x10x4 by 3x3x4x8 pad 1x1x1x1 leaky exact"
QUICKEST = GPU_FAMILIES[-1]  # the GPU family that a CPU interprets by default


@pytest.fixture(params=FAMILIES)
def family(request):
    with interpreting(request.param):
        yield request.param


@pytest.fixture
def launches(monkeypatch):
    """The choice of kernel and the layer, for each one that is lowered."""
    seen = []
    run = families.run

    def record(choice, layer, *arguments, **options):
        seen.append((choice, layer))
        return run(choice, layer, *arguments, **options)

    monkeypatch.setattr(families, "run", record)
    for primitive in (conv_primitive.conv_p, reorg_primitive.reorg_p):  # so that nothing is cached
        monkeypatch.setattr(primitive, "impl", dispatch.eager_rule(primitive, "call"))
    return seen


def conv(implementation="pallas", activation="leaky"):
    return functools.partial(ops.conv2d, activation=activation, implementation=implementation)


def test_a_cpu_interprets_the_kernels_that_the_tests_choose(family, launches):
    assert_close(conv()(X[:1], KERNEL, BIAS), WANT[:1])
    assert [(choice.family, str(layer)) for choice, layer in launches] == [(family, LAYER.replace("4x6", "1x6"))]


def test_without_triton_a_cpu_interprets_mosaic_or_says_why_not(launches):
    with without_triton():
        if HAS_MOSAIC:
            assert_close(conv()(X[:1], KERNEL, BIAS), WANT[:1])
            assert [choice.family for choice, _ in launches] == ["mosaic"]
        else:
            with pytest.raises(jdl.JdlError, match=r"Triton kernels cannot be imported.*need jax 0.11.2 or later"):
                conv()(X, KERNEL, BIAS)


def lowered_for_a_gpu(capability, function, dtype):
    """The program's text, on a machine whose GPU reports that compute capability."""
    local_devices = jax.local_devices
    gpu = types.SimpleNamespace(compute_capability=capability, device_kind="some GPU")
    operands = [jax.ShapeDtypeStruct(array.shape, dtype) for array in (X, KERNEL, BIAS)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dispatch, "default_platform", lambda: "gpu")
        patch.setattr(
            jax, "local_devices", lambda backend: [gpu] if backend == "gpu" else local_devices(backend=backend)
        )
        # The choice is what is tested here. benchmarks/compile_kernels.py compiles the kernels themselves.
        patch.setattr(
            families,
            "run",
            lambda choice, layer, *_, **__: jax.ffi.ffi_call(
                choice.family, jax.ShapeDtypeStruct(layer.output, dtype)
            )(),
        )
        return jax.jit(function).trace(*operands).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize(
    ("capability", "dtype", "precision", "serving", "reason"),
    [
        ("9.0", "bfloat16", None, ["mosaic", "triton"], None),
        ("9.0", "float32", None, ["mosaic", "triton"], None),
        ("10.0", "float16", None, ["mosaic", "triton"], None),
        ("9.0", "float32", "highest", ["triton"], "multiplies float32 as TF32"),
        ("10.0", "float32", None, ["triton"], "no float32 matrix product on Blackwell"),
        ("8.9", "bfloat16", None, ["triton"], "9.0 or 10.0, not 8.9"),
        ("12.0", "bfloat16", None, ["triton"], "9.0 or 10.0, not 12.0"),
        ("7.5", "float16", None, [], "9.0 or 10.0, not 7.5"),
        ("gfx942", "float16", None, [], "for NVIDIA GPUs and TPUs"),
    ],
)
def test_each_gpu_gets_its_kernel_or_a_reason_and_xla_by_default(capability, dtype, precision, serving, reason):
    def check(available):
        def text(implementation):
            return lowered_for_a_gpu(capability, functools.partial(conv(implementation), precision=precision), dtype)

        assert "stablehlo.convolution" in text(None)
        if chosen := [family for family in serving if family in available]:
            assert f"custom_call @{chosen[0]}" in text("pallas")
        else:
            cause = reason if HAS_MOSAIC or capability not in ("9.0", "10.0") else "need jax 0.11.2 or later"
            with pytest.raises(jdl.JdlError, match=f"conv2d: implementation='pallas' cannot run: .*{cause}"):
                text("pallas")

    check(GPU_FAMILIES)
    with without_triton():
        check(["mosaic"] * HAS_MOSAIC)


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


def test_float32_under_x64(family):
    x = X[:1, :4]
    with jax.enable_x64():
        assert_close(conv()(x, KERNEL, BIAS), oracles.conv(x, KERNEL, BIAS, padding=1, activation="leaky"))
        assert_close(ops.reorg(x, 2, layout="reorg", implementation="pallas"), oracles.reorg(x, 2, "reorg"))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("family", "activation"),
    [(QUICKEST, "mish"), ("tpu", "tanh")],
    ids=["in the kernel", "after it"],
    indirect=["family"],
)
def test_a_residual_under_every_transform(family, activation):
    def block(implementation, x, residual):
        return convolve("conv2d", "HW", x, KERNEL, BIAS, 1, 1, 1, 1, activation, None, implementation, residual)

    function = functools.partial(block, "pallas")
    residual = normal(3, *WANT.shape)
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
        mesh = jax.make_mesh((4,), ("batch",), (kind,), devices=jax.devices("cpu"))
        arguments = jax.device_put([X, residual], NamedSharding(mesh, PartitionSpec("batch")))
        with jax.set_mesh(mesh):
            compiled = jax.jit(function).lower(*arguments).compile()
        assert "all-gather" not in compiled.as_text()
        assert_close(compiled(*arguments), bare + residual)


def test_the_table_holds_only_wins_on_accelerators():
    assert "cpu" not in wins.table()
    assert all(win["pallas_us"] < win["xla_us"] for wins in wins.table().values() for win in wins.values())


@pytest.mark.parametrize(
    ("text", "cause"), [("{", "not valid JSON"), ('{"version": 3, "devices": {}}', "reads formats 1 to 2")]
)
def test_a_table_in_another_format_is_refused(tmp_path, text, cause):
    (tmp_path / "wins.json").write_text(text)
    with pytest.raises(jdl.JdlError, match=f"wins.json.*{cause}"):
        wins.read(tmp_path / "wins.json")


@only_if(HAS_TRITON)
def test_a_table_of_version_1_still_chooses_its_kernels(tmp_path, monkeypatch, launches):
    win = {"tiles": [128, 16, 16, 8, 2], "pallas_us": 1.0, "xla_us": 2.0, "jax": "0.10.2"}
    path = tmp_path / "wins.json"
    path.write_text(json.dumps({"version": 1, "devices": {"cpu": {LAYER: win}, "TPU v5 lite": {LAYER: win}}}))
    monkeypatch.setattr(wins, "table", lambda: wins.read(path))
    assert wins.table()["TPU v5 lite"][LAYER]["kernels"] == "tpu"
    with without_triton():  # A win that this JAX cannot run is ignored.
        assert_close(conv(None)(X, KERNEL, BIAS), WANT)
    assert not launches
    assert_close(conv(None)(X, KERNEL, BIAS), WANT)
    assert [choice for choice, _ in launches] == [("triton", (128, 16, 16, 8, 2))]


TILES = {"triton": (128, 16, 16, 8, 2), "mosaic": (8, 16, 16, 2, False)}


def win_with(monkeypatch, family):
    win = {"kernels": family, "tiles": list(TILES[family])}
    reorg = {"kernels": family, "tiles": {"triton": [512], "mosaic": [1, 4, 16, 1, False]}[family]}
    won = {LAYER: win, LAYER.replace("leaky", "linear"): win, "reorg3d float32 4x6x10x8 stride 2": reorg}
    monkeypatch.setattr(wins, "table", lambda: {"cpu": won, "another device": {}})


@pytest.fixture
def winning(monkeypatch):
    win_with(monkeypatch, QUICKEST)


def test_the_default_takes_pallas_only_where_it_won_and_with_the_tiles_that_won(winning, launches):
    default = jax.jit(conv(None))
    assert_close(default(X[:2], KERNEL, BIAS), WANT[:2])
    assert_close(jax.vmap(default, (0, None, None))(np.stack([X, X]), KERNEL, BIAS), [WANT, WANT])
    assert_close(jax.export.export(default, platforms=["cpu"])(X, KERNEL, BIAS).call(X, KERNEL, BIAS), WANT)
    assert_close(conv("xla")(X, KERNEL, BIAS), WANT)
    assert not launches
    assert_close(default(X, KERNEL, BIAS), WANT)
    assert [choice for choice, _ in launches] == [(QUICKEST, TILES[QUICKEST])]


def test_a_model_that_took_pallas_from_the_table_is_still_folded(winning):
    model = randomised(nnx.Sequential(nn.ConvBlock(4, 8, 3, rngs=nnx.Rngs(0)), nn.Reorg(2, layout="reorg3d")))
    model.eval()
    traced = str(jax.make_jaxpr(model)(X))
    plan = fuse(trace(model, X.shape))
    assert "implementation='pallas'" in traced and "jdl_reorg" in traced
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
    assert [getattr(layer, "residual", "reorg") for _, layer in launches] == [False, False, True, "reorg", "reorg"]


@only_if(HAS_MOSAIC)
def test_a_predictor_packs_its_weights_once_for_all_calls_and_shapes(monkeypatch):
    kernels = families.load("mosaic")
    pack = kernels.pack
    packed = []

    def record(layer, kernel, bias):
        # The callback counts executions, also those inside a compiled program.
        jax.debug.callback(lambda: packed.append(layer.kernel))
        return pack(layer, kernel, bias)

    monkeypatch.setattr(kernels, "pack", record)
    with interpreting("mosaic"):
        predictor = jdl.for_inference(lambda x: conv("xla")(x, KERNEL, BIAS), implementation="pallas")
        for x in (X[:1], X[1:2], X[:1, :3]):
            assert_close(predictor(x), oracles.conv(x, KERNEL, BIAS, padding=1, activation="leaky"))
        assert "Pallas:\n  conv 3x3 + bias + leaky" in predictor.explain(X[:1])
        jax.effects_barrier()
        assert packed == [KERNEL.shape]
        # Derivatives come from the model, and another predictor can hold this one.
        x = X[:1, :3]
        assert_close(
            jax.grad(lambda x: predictor(x).sum())(x), jax.grad(lambda x: conv("xla")(x, KERNEL, BIAS).sum())(x)
        )
        assert_close(jdl.for_inference(lambda x: -predictor(x))(x), -predictor(x))


@only_if(HAS_MOSAIC)
def test_xla_can_stand_in_for_a_kernel_whose_weights_were_packed(monkeypatch, launches):
    win_with(monkeypatch, "mosaic")
    monkeypatch.setattr(dispatch, "choose", lambda *args, **options: "xla")  # as on a GPU
    predictor = jdl.for_inference(lambda x: conv("xla")(x, KERNEL, BIAS))
    assert_close(jax.vmap(predictor)(np.stack([X, X])), [WANT, WANT])
    assert_close(jax.export.export(jax.jit(predictor), platforms=["cpu"])(X).call(X), WANT)
    assert not launches
    assert_close(predictor(X), WANT)
    assert [choice for choice, _ in launches] == [("mosaic", TILES["mosaic"])]


@pytest.mark.parametrize("implementation", ["xla", "pallas"])  # tests/inference/test_precisions.py has the default
def test_bfloat16_inference(implementation):
    case = DATA / "layers" / "yolo-mask"
    x = normal(0, 1, 16, 24, 3)
    model = jdl.darknet.load(case / "net.cfg", case / "net.weights")
    predictor = jdl.for_inference(model, implementation=implementation, dtype=jnp.bfloat16)
    [got] = predictor(x)
    [want] = jdl.for_inference(model)(x)
    assert got.dtype == np.float32
    assert np.abs(got - want).max() > 2**-12, "nothing was rounded"
    assert_close(got, want, 2**-6)


def test_layers_that_are_not_recognised_keep_their_dtype():
    def model(x):
        y = ops.conv2d(x, KERNEL, BIAS, activation="leaky")
        return y, ops.conv2d(y / 3 + 1000 - 1000, np.eye(8, dtype=np.float32)[None, None])

    y, third = jdl.for_inference(model, implementation="xla", dtype="bfloat16")(X)
    assert_close(third, y / 3, 2**-7)
    for wrong in (jnp.int8, "half precision"):
        with pytest.raises(jdl.JdlError, match="for_inference: unknown dtype"):
            jdl.for_inference(model, dtype=wrong)
