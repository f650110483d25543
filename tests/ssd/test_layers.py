"""SSD's layers against Caffe, amdegroot/ssd.pytorch, torchvision and neon."""

import json

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jdl
from jdl import ops, ssd
from tests.support import DATA, assert_close

NORMALIZE, PRIORS, CODER, OUTPUT, LOSS = (
    np.load(DATA / "ssd" / f"{name}.npz")
    for name in ("normalize", "priors", "box_coder", "detection_output", "multibox_loss")
)


@pytest.mark.parametrize("across", [0, 1])
@pytest.mark.parametrize("shared", [0, 1])
def test_normalize_is_caffes(across, shared):
    layer = jdl.nn.L2Normalize(6, across_spatial=bool(across), channel_shared=bool(shared))
    layer.scale[...] = NORMALIZE["shared_scale"][0] if shared else NORMALIZE["scale"]
    assert_close(layer(NORMALIZE["x"]), NORMALIZE[f"caffe_across{across}_shared{shared}"])


def test_normalize_has_pytorchs_gradient_and_a_finite_one_at_zero():
    dx, dscale = jax.vjp(ops.l2_normalize, NORMALIZE["grad_x"], NORMALIZE["scale"])[1](NORMALIZE["grad_dy"])
    assert_close(dx, NORMALIZE["grad_dx"])
    assert_close(dscale, NORMALIZE["grad_dscale"])
    assert np.isfinite(jax.grad(lambda x: ops.l2_normalize(x).sum())(NORMALIZE["x"])).all()


@pytest.mark.parametrize(("name", "spec"), json.loads((DATA / "ssd/priors.json").read_text()).items())
def test_caffes_priors(name, spec):
    maps = [
        ssd.PriorMap(m["hw"], m["min_size"], m["max_size"], m["aspect_ratio"], m.get("step"), spec["flip"])
        for m in spec["maps"]
    ]
    got = ssd.prior_boxes(spec["image_hw"], maps, offset=spec["offset"], clip="corners" if spec["clip"] else "none")
    assert_close(got, PRIORS[name], 1e-6)


def test_the_three_sets_of_ssd300():
    assert_close(ssd.ssd300_priors("caffe"), PRIORS["caffe_ssd300"], 1e-6)
    centred = ops.convert_boxes(ssd.ssd300_priors("amdegroot"), "xyxy", "cxcywh")
    assert_close(centred, PRIORS["amdegroot_ssd300_cxcywh"], 1e-6)
    assert_close(ssd.ssd300_priors("torchvision"), PRIORS["torchvision_ssd300_pixels"] / 300, 1e-6)


@pytest.mark.parametrize(("source", "cap"), [("amdegroot", None), ("torchvision", 1000 / 16)])
def test_box_coding(source, cap):
    assert_close(ssd.encode_boxes(CODER["boxes"], CODER["priors"]), CODER[f"encoded_{source}"])
    assert_close(ssd.decode_boxes(CODER["loc"][None], CODER["priors"], max_growth=cap)[0], CODER[f"decoded_{source}"])


@pytest.mark.parametrize("case", ["default", "small_top_k", "small_keep", "nothing"])
def test_detection_output_is_caffes(case):
    threshold, overlap, top_k, keep = OUTPUT[f"{case}/params"].tolist()
    options = {"score_threshold": threshold, "iou_threshold": overlap, "top_k": int(top_k), "max_detections": int(keep)}
    found = jax.jit(lambda *args: ssd.detection_output(*args, OUTPUT["priors"], **options))(
        OUTPUT["loc"], OUTPUT["scores"]
    )
    for n in range(2):
        assert_close(
            np.c_[found.class_id[n], found.scores[n], found.boxes[n]][found.valid[n]], OUTPUT[f"{case}/image{n}"]
        )


@pytest.mark.parametrize(
    ("case", "source", "contested"),
    [
        ("plain", "torchvision", "greedy"),
        ("plain", "amdegroot", "last"),
        ("plain", "neon", "greedy"),
        ("contested", "torchvision", "last"),
        ("contested", "amdegroot", "last"),
        ("contested", "neon", "greedy"),
        ("empty_image", "torchvision", "greedy"),
        ("all_empty", "torchvision", "last"),
    ],
)
def test_matching_loss_and_gradients(case, source, contested):
    labels, prefix = LOSS[f"{case}/labels"], f"{case}/{source}/"
    truths = LOSS["priors"], np.where(labels[..., None] > 0, LOSS[f"{case}/boxes"], np.nan), labels

    def total(codes, logits):
        loss = ssd.multibox_loss(codes, logits, *truths, padding_label=0, contested=contested)
        return sum(loss), loss

    gradients, loss = jax.jit(jax.grad(total, (0, 1), has_aux=True))(LOSS["loc"], LOSS["logits"])
    for got, name in zip((*loss, *gradients), ("loss_loc", "loss_conf", "grad_loc", "grad_logits"), strict=True):
        assert_close(got, LOSS[prefix + name], 2e-6)
    if prefix + "match" in LOSS:
        np.testing.assert_array_equal(
            ssd.match_priors(*truths, padding_label=0, contested=contested), LOSS[prefix + "match"]
        )


def total_loss(codes, logits, boxes, labels):
    return sum(ssd.multibox_loss(codes, logits, LOSS["priors"], boxes, labels, padding_label=0))


BATCH = LOSS["loc"], LOSS["logits"], LOSS["plain/boxes"], LOSS["plain/labels"]


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_the_loss_is_global_on_a_sharded_batch_and_per_image_under_vmap(kind):
    mesh = jax.make_mesh((3,), ("batch",), (kind,), devices=jax.devices()[:3])
    sharded = jax.device_put(BATCH, NamedSharding(mesh, PartitionSpec("batch")))
    assert_close(jax.jit(jax.grad(total_loss, 1))(*sharded), LOSS["plain/torchvision/grad_logits"], 2e-6)
    each = jax.jit(jax.vmap(total_loss))(*(array[:, None] for array in BATCH))
    matches = (LOSS["plain/torchvision/match"] >= 0).sum(1)
    want = LOSS["plain/torchvision/loss_loc"] + LOSS["plain/torchvision/loss_conf"]
    assert_close((each * matches).sum() / matches.sum(), want)


def test_no_truths_at_all_and_a_label_that_is_no_class():
    codes, logits, boxes, labels = BATCH
    assert jax.jit(total_loss)(codes, logits, boxes[:, :0], labels[:, :0]) == 0
    assert np.isnan(jax.jit(total_loss)(codes, logits, boxes, labels * 9))


def test_labels_may_count_from_0_as_in_a_batch():
    *arrays, labels = BATCH
    loss = jax.jit(lambda labels: ssd.multibox_loss(*arrays[:2], LOSS["priors"], arrays[2], labels, padding_label=-1))
    assert_close(loss(labels - 1), [LOSS[f"plain/torchvision/loss_{term}"] for term in ("loc", "conf")], 2e-6)
    matches = ssd.match_priors(LOSS["priors"], arrays[2], labels - 1, padding_label=-1)
    np.testing.assert_array_equal(matches, LOSS["plain/torchvision/match"])


def test_a_batchs_labels_are_not_taken_for_an_ssds_in_silence():
    codes, logits, boxes, labels = BATCH
    with pytest.raises(TypeError, match="padding_label"):
        ssd.multibox_loss(codes, logits, LOSS["priors"], boxes, labels)
    with pytest.raises(TypeError, match="padding_label"):
        ssd.match_priors(LOSS["priors"], boxes, labels)
    assert np.isnan(jax.jit(total_loss)(codes, logits, boxes, labels - 1))


def test_the_wrong_number_of_priors_is_named():
    with pytest.raises(jdl.ShapeError, match="1104 priors need codes"):
        total_loss(LOSS["loc"][:, 1:], *BATCH[1:])
    with pytest.raises(jdl.ShapeError, match=r"priors \[K, 4\], not \(3, 1104, 4\) and \(1, 4\)"):
        ssd.decode_boxes(LOSS["loc"], LOSS["priors"][:1])
