import gc
import multiprocessing
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jdl
from jdl import nn, ops
from jdl._graph import fusion
from jdl._graph.nodes import Conv
from jdl._graph.plan import Opaque
from jdl._graph.recognition import recognise
from jdl._graph.tracing import Snapshot, trace
from jdl.inference import _predictor
from jdl.inference._baseline import plain_jax
from jdl_kernels import cpu
from tests.support import IMPLEMENTATIONS, SMALL_CFG, assert_close, needs_kernels, normal, randomised

X = normal(0, 2, 12, 20, 3)


@pytest.fixture(scope="module")
def small():
    return randomised(jdl.darknet.load(SMALL_CFG))


def block(inputs, outputs, size=3, **options):
    return nn.ConvBlock(inputs, outputs, size, rngs=nnx.Rngs(inputs + outputs), **options)


def ready(*layers):
    model = randomised(nnx.Sequential(*layers))
    model.eval()
    return model


def recognised(model):
    return recognise(Snapshot(model).flatten(jax.ShapeDtypeStruct(X.shape, X.dtype)))


def calls(predictor, x):
    return jax.jit(predictor).lower(x).as_text().count("@jdl_program")


def test_each_rewrite_alone_keeps_the_result_and_together_they_leave_only_convolutions():
    model = ready(block(3, 8), nn.MaxPool(2), nn.MergeSum([], block(8, 8, activation="mish")))
    plan = recognised(model)
    want = model(X)
    for rewrite in (fusion.fold_batch_norm, fusion.fuse_activations, fusion.fuse_pools, fusion.fuse_residuals):
        before = len(plan.nodes)
        plan = rewrite(plan)
        assert len(plan.nodes) < before
        assert_close(plan.run(X)[0], want)
        assert_close(rewrite(recognised(model)).run(X)[0], want)
    assert [type(node.op) for node in plan.nodes] == [Conv, Conv]


def derivative_of_leaky(x):
    return jax.grad(lambda y: ops.activate(y, "leaky").sum())(x)


VECTOR = normal(5, 1, 1, 1, 8)
AFTER_A_CONVOLUTION = {
    "a second reader": lambda y: (y * VECTOR, y),
    "a reversed subtraction": lambda y: VECTOR - y,
    "a reversed division": lambda y: VECTOR / (y + 20),
    "a scale for each pixel": lambda y: y * normal(1, 1, 12, 20, 1),
    "a constant map": lambda y: y + normal(1, 2, 12, 20, 8),
    "a scale after the activation": lambda y: ops.activate(y, "leaky") * VECTOR,
    "a negative scale after a pool": lambda y: ops.max_pool(y, 2) * -2.0,
    "a pool after mish": lambda y: ops.max_pool(ops.activate(y, "mish"), 2),
    "a pool that rounds up": lambda y: ops.max_pool(y, 2, padding=[(0, 0), (1, 1)]),
    "a sum with itself": lambda y: y + y,
    "an activation after a sum": lambda y: ops.activate(y + jnp.tanh(y), "relu"),
    "a concat of itself and slices": lambda y: ops.concat(y, y[..., 2:5], y, ops.concat(y[..., ::2], y)),
    "a floor above zero": lambda y: jnp.maximum(y, 0.5),
    "the derivative of an activation": derivative_of_leaky,
    "an activation mapped over channels": lambda y: jax.vmap(lambda v: ops.activate(v, "normalize_channels"), 3, 3)(y),
    "control flow": lambda y: jax.lax.cond(
        y.sum() > 0, jnp.sin, jnp.cos, jax.lax.fori_loop(0, 2, lambda _, v: v / 2, y)
    ),
    "a constant output and a tree": lambda y: {"ones": jnp.ones(3), "best": [y.argmax(3), jnp.float32(2)]},
    "another dtype": lambda y: ops.max_pool(y.astype(jnp.float16).astype(jnp.float32).round(), 3),
}


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("name", AFTER_A_CONVOLUTION)
def test_what_must_not_be_fused_is_not(name, implementation):
    model = ready(block(3, 8, activation="linear"), AFTER_A_CONVOLUTION[name])
    jax.tree.map(assert_close, jdl.for_inference(model, implementation=implementation)(X), model(X))


@needs_kernels
def test_plain_flax_layers_reach_the_kernels_and_custom_ones_pass_through():
    rngs = nnx.Rngs(0)
    start = [nnx.Conv(3, 8, (3, 3), 2, rngs=rngs), nnx.BatchNorm(8, rngs=rngs), nnx.relu, nnx.Dropout(0.5, rngs=rngs)]
    model = ready(*start, block(8, 8), nn.Upsample(2))
    assert not any(isinstance(node.op, Opaque) for node in fusion.fuse(trace(model, X.shape)).nodes)
    custom = ready(model, nn.L2Normalize(8), block(8, 4, 1))
    for each, expected in ((model, 1), (custom, 2)):
        predictor = jdl.for_inference(each)
        assert calls(predictor, X) == expected
        assert_close(predictor(X), each(X))


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_any_batch_and_size_and_every_transform(small, implementation):
    predictor = jdl.for_inference(small, implementation=implementation)
    x = normal(0, 3, 16, 40, 3)
    [want] = small(x)
    assert_close(jax.jit(lambda x: predictor(x)[0] * 2)(x), 2 * want)
    assert_close(predictor(x)[0], want)
    assert_close(predictor(x[:1].astype(float))[0], want[:1])
    assert_close(jax.vmap(predictor)(x[:, None])[0][:, 0], want)
    assert_close(*(jax.jit(jax.grad(lambda x, f=f: jnp.sin(f(x)[0]).sum()))(x) for f in (predictor, small)))
    assert (calls(predictor, x) > 0) == (implementation == "native")


def test_the_baseline_is_the_same_network_on_lax(small):
    x = normal(0, 1, 16, 40, 3)
    plain = plain_jax(small, x)
    assert_close(plain(x)[0], small(x)[0])
    assert jax.jit(plain).lower(x).as_text().count("stablehlo.convolution") == 7


def test_the_predictor_and_the_model_leave_each_other_alone():
    model = ready(block(3, 8))
    want = np.array(model(X))
    model.train()
    predictor = jdl.for_inference(model)
    assert not model.layers[0].norm.use_running_average
    model(X)
    kernel = model.layers[0].kernel
    kernel.set_value(jax.jit(lambda k: k * 0, donate_argnums=0)(kernel.get_value()))
    assert_close(predictor(X), want)


@needs_kernels
def test_weights_are_packed_once(monkeypatch):
    packed = []
    pack = cpu.pack
    monkeypatch.setattr(cpu, "pack", lambda *args: packed.append(args) or pack(*args))
    predictor = jdl.for_inference(ready(block(3, 8), block(8, 8, 1)))
    for x in (X, X, X[:1], X[:, :8]):
        predictor(x)
    assert len(packed) == 2


@pytest.mark.exhaustive
def test_only_the_shapes_used_last_stay_compiled(monkeypatch):
    monkeypatch.setattr(_predictor, "_MAX_SHAPES", 2)
    model = ready(block(3, 8))
    client = jax.devices()[0].client
    predictor = jdl.for_inference(model)
    programs = []
    for width in range(4, 10):
        predictor(X[:, :, :width])
        gc.collect()
        programs.append((len(client.live_executables()), len(jax.live_arrays())))
    assert programs[2:] == [programs[1]] * 4
    assert_close(predictor(X[:, :, :4]), model(X[:, :, :4]))


def test_a_pickled_predictor_detects_the_same():
    predictor = jdl.for_inference(jdl.load("demo"))
    image = jdl.demo.scene(3).image
    want = jdl.detect(predictor, image)
    got = jdl.detect(pickle.loads(pickle.dumps(predictor)), image)
    assert (got.names, got.xyxy.tolist()) == (want.names, want.xyxy.tolist())


def test_mistakes_are_named(small):
    with pytest.raises(jdl.JdlError, match="must be a module or a function, not a str"):
        jdl.for_inference("net.cfg")
    with pytest.raises(jdl.JdlError, match=r"takes jdl.for_inference\(model\), not a Network"):
        jdl.detect(small, X[0])
    with pytest.raises(jdl.JdlError, match="no detection head"):
        jdl.detect(jdl.for_inference(jnp.sin), X[0])
    with pytest.raises(jdl.ShapeError, match=r"layer 5 \[reorg3d\]"):
        jdl.for_inference(small)(X)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_gets_an_error_where_jax_would_hang(small):
    predictor = jdl.for_inference(jnp.sin)
    predictor(X)

    def child():
        for work in (lambda: predictor(X), lambda: jdl.for_inference(small), lambda: jdl.load("demo")):
            with pytest.raises(jdl.JdlError, match='"spawn"'):
                work()

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(60)
    process.kill()
    assert process.exitcode == 0
