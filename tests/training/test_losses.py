"""The losses, the rates and SGD against what Darknet computed."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jdl
from jdl import ops
from tests.support import DATA, assert_close, normal, write_cfg

LOSS = DATA / "loss"
INDEX = json.loads((LOSS / "index.json").read_text())
RATES = json.loads((LOSS / "learning_rates.json").read_text())
HEADS = [name for name in INDEX if not name.startswith("sgd")]
QUICK = """yolo_mse_same_cell yolo_mse_class_counters yolo_mse_label_smooth_iou_thresh yolo_mse_focal yolo_giou_disjoint
    yolo_ciou_max_delta yolo_ciou_objectness_smooth region_warmup region_same_cell""".split()
HEAD = "[convolutional]\nfilters=6\nactivation=linear\n[yolo]\nclasses=1\nanchors=4,4"


def cases(names):
    return [pytest.param(name, marks=[] if name in QUICK else [pytest.mark.exhaustive]) for name in names]


def truths(rows):
    """Darknet's (cx, cy, w, h, class), which end at the first cx of 0."""
    boxes = np.concatenate([rows[..., :2] - rows[..., 2:4] / 2, rows[..., :2] + rows[..., 2:4] / 2], -1)
    return boxes, np.where(rows[..., 0] > 0, rows[..., 4], -1).astype(np.int32)


def loss_and_delta(name, data, dialect="alexeyab", **changes):
    network = jdl.darknet._loading.abstract_network(jdl.darknet._config.read_config(LOSS / name / "net.cfg", dialect))
    loss = jdl.training.darknet_loss(network, **changes)

    def total(raw, boxes, labels, seen):
        return len(raw) * sum(loss([raw], boxes, labels, (96, 128), seen).values())

    value, gradient = jax.jit(jax.value_and_grad(total))(data["raw"], *truths(data["truth"]), data.get("seen", 0))
    return value, -gradient


@pytest.mark.parametrize("name", cases(HEADS))
def test_the_gradient_is_darknets_delta(name):
    data = np.load(LOSS / name / "data.npz")
    for dialect, suffix in [("alexeyab", ""), ("pjreddie", "_pjreddie")]:
        if f"delta{suffix}" in data:
            value, delta = loss_and_delta(name, data, dialect)
            np.testing.assert_allclose(delta, data[f"delta{suffix}"], rtol=0, atol=1e-5)
            assert_close(value, data[f"loss{suffix}" if INDEX[name]["exact"] else "textbook_loss"], 1e-5)


@pytest.mark.parametrize("name", cases(["yolo_iou", "yolo_giou_disjoint", "yolo_diou", "yolo_ciou_new_coords"]))
def test_the_exact_box_gradient_is_pytorchs(name):
    data = np.load(LOSS / name / "data.npz")
    _, delta = loss_and_delta(name, data, exact_box_gradient=True)
    np.testing.assert_allclose(delta, data["textbook_delta"], rtol=0, atol=1e-5)


@jax.jit
def small_loss(raw, boxes, labels):
    options = jdl.ops.YoloOptions(iou_objectness=True)
    return jdl.ops.yolo_loss(raw, boxes, labels, [(16, 16)], (32, 64), options=options)


def test_objectness_can_learn_the_iou():
    # The first cell predicts (8, 8) to (24, 24), which is half of this truth.
    boxes, labels = np.array([[[0, 0.25, 0.5, 0.75]]]), np.array([[0]])
    gradient = jax.grad(lambda raw: small_loss(raw, boxes, labels).objectness)(jnp.zeros((1, 1, 2, 6)))
    assert_close(gradient[0, 0, :, 4], [0.5 - 0.5, 0.5 - 0])


def test_padding_is_never_read_and_bad_truths_give_nan():
    raw, box = jnp.ones((1, 1, 2, 6)), np.array([[[0.1, 0.2, 0.4, 0.9]]])
    nothing = small_loss(raw, box[:, :0], np.zeros((1, 0), int))
    assert_close(nothing, [0, 2 * np.log1p(np.e), 0])
    assert_close(small_loss(raw, box * np.nan, np.array([[-1]])), nothing)
    assert_close(small_loss(raw, box * 0, np.array([[0]])), nothing)
    for boxes, label in [(box, 1), (box * 100, 0), (box * np.nan, 0)]:
        assert np.isnan(small_loss(raw, boxes, np.array([[label]]))).all()
    with pytest.raises(jdl.ShapeError, match=r"labels \[1, T\], not \(1, 1, 4\) and float32"):
        small_loss(raw, box, np.zeros((1, 1)))


@pytest.mark.parametrize("policy", RATES)
def test_learning_rates(policy, tmp_path):
    keys = "".join(f"{key}={str(value).strip('[]')}\n" for key, value in RATES[policy]["net"].items())
    schedule = jdl.training.darknet_schedule(jdl.darknet.load(write_cfg(tmp_path, keys + HEAD)))
    want = RATES[policy]["rate_at_iteration"]
    np.testing.assert_allclose(jax.jit(jax.vmap(schedule))(np.arange(len(want))), want, rtol=2e-5, atol=1e-10)


@pytest.mark.parametrize("name", ["sgd_plain", "sgd_schedule"])
@pytest.mark.exhaustive
def test_three_updates_of_sgd(name):
    data = np.load(LOSS / name / "data.npz")
    model = jdl.darknet.load(LOSS / name / "net.cfg", LOSS / name / "before.weights")
    loss, optimizer = jdl.training.darknet_loss(model), jdl.training.darknet_optimizer(model)
    graph, parameters = nnx.split(model)

    @jax.jit
    def update(parameters, state, x, boxes, labels):
        def total(parameters):
            return sum(loss(nnx.merge(graph, parameters)(x), boxes, labels, x.shape[1:3]).values())

        updates, state = optimizer.update(jax.grad(total)(parameters), state, parameters)
        return optax.apply_updates(parameters, updates), state

    state = optimizer.init(parameters)
    for step in range(3):
        parameters, state = update(parameters, state, data["images"][step], *truths(data["truth"][step]))
        for layer in (0, 1, 3):
            ours, prefix = parameters.layers[layer], f"alexeyab/step{step + 1}/{layer}"
            assert_close(ours.kernel[...].transpose(3, 2, 0, 1), data[f"{prefix}.weights"], 1e-6)
            assert_close(ours.bias[...], data[f"{prefix}.biases"], 1e-6)


@pytest.mark.parametrize(
    ("net", "head", "message"),
    [
        ("policy=random\n", "", "line 5: unknown policy 'random'"),
        ("policy=steps\nsteps=1,2\nscales=.1\n", "", "a number in scales= for each"),
        ("learning_rate=0,01\n", "", "line 5: learning_rate=0,01 has a comma"),
        ("", "\niou_loss=eiou", "line 11: unknown iou_loss 'eiou'"),
    ],
)
def test_a_bad_training_key_stops_training_but_not_inference(tmp_path, net, head, message):
    model = jdl.darknet.load(write_cfg(tmp_path, net + HEAD + head))
    with pytest.raises(jdl.CfgError, match=message):
        jdl.training.darknet_optimizer(model), jdl.training.darknet_loss(model)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["yolo_ciou_yolov4", "region_same_cell"])
def test_the_losses_under_the_other_transforms(name):
    data, cfg = np.load(LOSS / name / "data.npz"), jdl.darknet._config.read_config(LOSS / name / "net.cfg", "alexeyab")
    loss = jdl.training.darknet_loss(jdl.darknet._loading.abstract_network(cfg))
    arguments, want = (data["raw"], *truths(data["truth"])), -data["delta"]

    def total(raw, boxes, labels):
        return len(raw) * sum(loss([raw], boxes, labels, (96, 128), data.get("seen", 0)).values())

    gradient, direction = jax.jit(jax.grad(total)), normal(0, *want.shape)
    assert_close(jax.jit(jax.vmap(gradient))(*(each[:, None] for each in arguments))[:, 0], want, 1e-5)
    tangent = jax.jit(lambda raw: jax.jvp(lambda raw: total(raw, *arguments[1:]), (raw,), (direction,))[1])
    assert_close(tangent(arguments[0]), np.vdot(want, direction), 1e-4)
    second = jax.jit(jax.grad(lambda raw: jnp.vdot(gradient(raw, *arguments[1:]), direction)))(arguments[0])
    assert 0 < abs(second).max() < np.inf
    for kind in (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit):
        mesh = jax.make_mesh((len(want),), ("batch",), (kind,))
        sharded = jax.device_put(arguments, jax.NamedSharding(mesh, jax.P("batch")))
        assert_close(gradient(*sharded), want, 1e-5)
    with jax.set_mesh(mesh):
        assert_close(gradient(sharded[0], *arguments[1:]), want, 1e-5)


@pytest.mark.parametrize("kind", ["yolo", "region", "aligned", "multibox"])
def test_no_loss_has_a_matrix_product_for_jax_0_10_2_to_miscompile(kind):
    """On a CPU that version can fuse a large product with a sum after it, and get both wrong."""
    boxes, labels, anchors = np.float32([[[0.1, 0.2, 0.5, 0.9]]]), np.int32([[0]]), [(1, 2)]
    losses = {
        "yolo": lambda x: ops.yolo_loss(x, boxes, labels, anchors, (16, 24), options=ops.YoloOptions(iou_loss="ciou")),
        "region": lambda x: ops.region_loss(x, boxes, labels, anchors, seen=0),
        "aligned": lambda x: ops.task_aligned_loss(*[x.reshape(1, 6, 8)] * 2, boxes, labels, (16, 24), strides=[8]),
        "multibox": lambda x: jdl.ssd.multibox_loss(
            *[x.reshape(1, 12, 4)] * 2, boxes[0].repeat(12, 0), boxes, labels, padding_label=-1
        ),
    }
    program = str(jax.make_jaxpr(jax.value_and_grad(lambda x: sum(losses[kind](x))))(np.ones((1, 2, 3, 8), "f4")))
    assert "reduce_sum" in program and "dot_general" not in program
