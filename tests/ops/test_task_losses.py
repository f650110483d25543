"""The losses of masks, keypoints and rotated boxes, against recorded cases."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jdl
from jdl import ops
from tests.support import DATA, assert_close

SIZE = (96, 160)
INPUTS = {
    "box_logits": "box_gradient",
    "class_logits": "class_gradient",
    "coefficients": "coefficient_gradient",
    "prototypes": "prototype_gradient",
    "keypoint_logits": "keypoint_gradient",
    "angle_logits": "angle_gradient",
}
TRUTHS = ("boxes", "labels", "masks", "keypoints")
DEGENERATE = ("seg-degenerate", "pose-degenerate", "obb-degenerate")
# Each of these has shapes of its own, and is compiled anew.
SLOW = ("seg-plain", "pose-plain", "pose-crowded", "pose-no-visibility", "obb-one-to-one")


def load(name):
    case = dict(np.load(DATA / "tasks" / f"{name}.npz"))
    for key in set(TRUTHS) & set(case):  # With the same number of truths, cases share one compiled program.
        widths = [(0, 0), (0, 9 - case[key].shape[1]), *[(0, 0)] * (case[key].ndim - 2)]
        case[key] = np.pad(case[key], widths, constant_values=-1 if key == "labels" else 0)
    if name.startswith("obb"):
        case["boxes"] = case["boxes"] * np.float32([[[*SIZE[::-1], *SIZE[::-1], 1]]])
    return case


def extra_term(inputs, truths, assigned, sigmas):
    if "masks" in truths:
        return [ops.mask_loss(inputs["coefficients"], inputs["prototypes"], truths["masks"], truths["boxes"], assigned)]
    arrays = inputs["keypoint_logits"], truths["keypoints"], truths["boxes"], assigned
    return ops.keypoint_loss(*arrays, SIZE, sigmas=sigmas)


@functools.partial(jax.jit, static_argnames=("top_k", "keep"))
def differentiate(inputs, truths, sigmas, top_k, keep):
    def total(inputs):
        logits, targets = (inputs["box_logits"], inputs["class_logits"]), (truths["boxes"], truths["labels"])
        options = {"top_k": top_k, "keep": keep, "return_assignment": True}
        if "angle_logits" in inputs:
            angles = ops.decode_angles(inputs["angle_logits"], rule="yolo26" if keep == 1 else "yolov8")
            terms, assigned = ops.rotated_aligned_loss(*logits, angles, *targets, SIZE, **options)
        else:
            terms, assigned = ops.task_aligned_loss(*logits, *targets, SIZE, **options)
            terms = (*terms, *extra_term(inputs, truths, assigned, sigmas))
        return sum(terms), (jnp.stack(terms), assigned)

    return jax.grad(total, has_aux=True)(inputs)


def run(case, place=lambda arrays: arrays):
    inputs, truths = (place({key: case[key] for key in keys if key in case}) for keys in (INPUTS, TRUTHS))
    with jax.numpy_dtype_promotion("strict"):
        return differentiate(inputs, truths, case.get("sigmas"), int(case["top_k"]), int(case["keep"]))


def assert_recorded(found, case):
    gradients, (terms, assigned) = found
    np.testing.assert_array_equal(assigned, case["assigned"])
    assert_close(terms, case["terms"], 1e-4)
    for key, gradient in gradients.items():
        want = case[INPUTS[key]]
        scale = np.abs(want).max() or 1  # The gradients are far below 1, so an absolute limit would say little.
        assert_close(np.asarray(gradient) / scale, want / scale, 1e-4, key)


def names():
    for path in sorted((DATA / "tasks").glob("[sop]*.npz")):
        yield pytest.param(path.stem, marks=[pytest.mark.exhaustive] * (path.stem in SLOW))


@pytest.mark.parametrize("name", list(names()))
def test_the_recorded_cases(name):
    case = load(name)
    assert_recorded(run(case), case)


@pytest.mark.parametrize("name", DEGENERATE)
def test_padding_may_hold_anything(name):
    case = load(name)
    case["labels"][:, 0] = -1
    gradients, (terms, _) = run(case)
    for key in {"boxes", "keypoints"} & set(case):
        case[key][:, 0] = np.nan
    again, (same_terms, _) = run(case)
    assert_close(same_terms, terms, 0)
    for key in gradients:
        assert_close(again[key], gradients[key], 0)


@pytest.mark.parametrize(
    ("name", "key", "factor", "first_nan"),
    [
        ("seg-degenerate", "boxes", 160, 0),
        ("pose-degenerate", "keypoints", 160, 3),
        ("obb-degenerate", "boxes", 1 / 300, 0),
        ("obb-degenerate", "boxes", -1, 0),
        ("obb-degenerate", "labels", 2, 0),
    ],
)
def test_truths_in_the_wrong_unit_or_of_no_class_make_the_loss_nan(name, key, factor, first_nan):
    case = load(name)
    _, (terms, _) = run(case | {key: case[key] * factor})
    assert np.isnan(terms[first_nan:][:3]).all()


@pytest.mark.exhaustive
@pytest.mark.parametrize(("name", "kind"), [("obb-plain", AxisType.Explicit), ("seg-merged", AxisType.Auto)])
def test_a_sharded_batch_gives_the_same(name, kind):
    case = load(name)
    mesh = jax.make_mesh((2,), ("batch",), (kind,), devices=jax.devices()[:2])
    assert_recorded(run(case, lambda arrays: jax.device_put(arrays, NamedSharding(mesh, PartitionSpec("batch")))), case)


def test_the_mask_loss_has_no_limit_on_assigned_cells_and_refuses_a_truth_that_is_missing():
    coefficients = np.linspace(-2, 2, 70, dtype=np.float32).reshape(1, 70, 1)
    loss = jax.jit(
        functools.partial(ops.mask_loss, coefficients, np.ones((1, 2, 3, 1), "f4"), np.ones((1, 1, 2, 3), bool))
    )
    box, assigned = np.float32([[[0, 0, 1, 1]]]), np.zeros((1, 70), np.int32)
    assert_close(loss(box, assigned), 7.5 * np.logaddexp(0, -coefficients).mean())
    assert np.isnan(loss(box, assigned + 1)) and np.isnan(loss(box * 9, assigned))


@pytest.mark.parametrize("name", ["seg-all-empty", "pose-all-empty"])
def test_no_truths_at_all_give_zero(name):
    case = load(name)
    truths = {key: case[key][:, :0] for key in TRUTHS if key in case}
    assert not np.any(jax.jit(lambda: extra_term(case, truths, case["assigned"], case.get("sigmas")))())


def test_mistaken_shapes_are_named():
    seg, pose, obb = map(load, DEGENERATE)
    with pytest.raises(jdl.ShapeError, match="with the channels last"):
        extra_term(seg | {"prototypes": seg["prototypes"].transpose(0, 3, 1, 2)}, seg, seg["assigned"], None)
    with pytest.raises(jdl.ShapeError, match=r"need masks of shape \(2, 9, 24, 40\)"):
        extra_term(seg, seg | {"masks": seg["masks"].repeat(4, 2)}, seg["assigned"], None)
    with pytest.raises(jdl.ShapeError, match="`assigned` as signed integers"):
        extra_term(seg, seg, seg["assigned"] >= 0, None)
    with pytest.raises(jdl.ShapeError, match="one for each point"):
        extra_term(pose, pose, pose["assigned"], [0.1])
    with pytest.raises(jdl.JdlError, match="sigmas must be positive"):
        extra_term(pose, pose, pose["assigned"], pose["sigmas"] * 0)
    with pytest.raises(jdl.ShapeError, match=r"boxes must have shape \[..., 5\]"):
        arrays = [obb[key] for key in ("box_logits", "class_logits", "angle_logits")]
        ops.rotated_aligned_loss(*arrays, obb["boxes"][..., :4], obb["labels"], SIZE)


def test_masks_may_hold_255():
    masks = np.uint8([[[255, 255, 0]], [[255, 0, 0]]])
    assert ops.mask_iou(*masks) == 0.5
    head = np.ones((1, 1, 1), "f4"), np.ones((1, 1, 3, 1), "f4")
    loss = ops.mask_loss(*head, masks[None, :1], np.float32([[[0, 0, 1, 1]]]), [[0]])
    assert_close(loss, 7.5 * np.logaddexp(0, [-1, -1, 1]).mean())


def test_keypoints_without_a_visibility_are_all_labelled():
    truths = np.float32([[[[0.5, 0.25]]]]), np.float32([[[0, 0, 1, 1]]])
    loss = ops.keypoint_loss(np.zeros((1, 1, 1, 2), "f4"), *truths, [[0]], 8, sigmas=[0.2], strides=[8])
    assert_close(loss.keypoints, 12 * (1 - np.exp(-(4**2 + 2**2) / (8 * 0.2**2 * 64))))
