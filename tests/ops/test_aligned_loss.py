"""The task-aligned loss and its assignment, against recorded cases."""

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
CASES = sorted((DATA / "aligned-loss").glob("*.npz"))
PLAIN = dict(np.load(DATA / "aligned-loss" / "plain.npz"))


def arguments(case):
    return [case[key] for key in ("box_logits", "class_logits", "boxes", "labels")]


@functools.partial(jax.jit, static_argnums=(4, 5))
def terms_and_gradients(box_logits, class_logits, boxes, labels, top_k=10, keep=None):
    def total(*logits):
        terms = jnp.stack(ops.task_aligned_loss(*logits, boxes, labels, SIZE, top_k=top_k, keep=keep))
        return terms.sum(), terms

    gradients, terms = jax.grad(total, (0, 1), has_aux=True)(box_logits, class_logits)
    return terms, *gradients


def assert_recorded(found, case):
    terms, *gradients = found
    assert_close(terms, case["terms"], 1e-4)
    for gradient, key in zip(gradients, ("box_gradient", "class_gradient"), strict=True):
        scale = np.abs(case[key]).max() or 1  # The gradients are far below 1, so an absolute limit would say little.
        assert_close(np.asarray(gradient) / scale, case[key] / scale, 1e-4)


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_the_recorded_cases(path):
    case = np.load(path)
    options = {"top_k": int(case["top_k"]), "keep": int(case["keep"])}

    @jax.jit
    def assign(box_logits, class_logits, boxes, labels):
        predicted, scores = ops.decode_anchor_free(box_logits, class_logits, SIZE)
        pixels, points = np.float32([[SIZE[::-1] * 2]]), ops.grid_points(SIZE)[0]
        return ops.task_aligned_assignment(
            predicted * pixels, scores, points, boxes * pixels, labels, **options, min_size=16
        )

    with jax.numpy_dtype_promotion("strict"):
        truth, weight = map(np.asarray, assign(*arguments(case)))
        assert_recorded(terms_and_gradients(*arguments(case), *options.values()), case)
    np.testing.assert_array_equal(truth, case["assigned"])
    one_hot = np.take_along_axis(case["labels"], truth, 1)[..., None] == np.arange(case["class_logits"].shape[2])
    assert_close(one_hot * weight[..., None], case["target_scores"], 1e-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_batch_gives_the_same(kind):
    mesh = jax.make_mesh((2,), ("batch",), (kind,), devices=jax.devices()[:2])
    sharded = jax.device_put(arguments(PLAIN), NamedSharding(mesh, PartitionSpec("batch")))
    assert_recorded(terms_and_gradients(*sharded), PLAIN)


def test_vmap_treats_each_batch_by_itself():
    stacked = [np.stack([each, each[::-1]]) for each in arguments(PLAIN)]
    terms = jax.jit(jax.vmap(lambda *arrays: jnp.stack(ops.task_aligned_loss(*arrays, SIZE))))(*stacked)
    assert_close(terms, [PLAIN["terms"]] * 2, 1e-4)


def test_padding_may_hold_anything_and_a_wrong_truth_makes_the_loss_nan():
    box_logits, class_logits, boxes, labels = arguments(PLAIN)
    boxes = np.pad(boxes, ((0, 0), (0, 1), (0, 0)), constant_values=np.nan)
    labels = np.pad(labels, ((0, 0), (0, 1)), constant_values=-1)
    assert_recorded(terms_and_gradients(box_logits, class_logits, boxes, labels), PLAIN)
    assert np.isnan(terms_and_gradients(box_logits, class_logits, boxes * 160, labels)[0]).all()
    assert np.isnan(terms_and_gradients(box_logits, class_logits, boxes[..., ::-1], labels)[0]).all()
    too_high = np.where(labels < 0, -1, class_logits.shape[2]).astype(labels.dtype)
    assert np.isnan(terms_and_gradients(box_logits, class_logits, boxes, too_high)[0]).all()


def test_no_truths_at_all_equals_only_padding():
    case = np.load(DATA / "aligned-loss" / "all-empty.npz")
    box_logits, class_logits, boxes, labels = arguments(case)
    assert_recorded(terms_and_gradients(box_logits, class_logits, boxes[:, :0], labels[:, :0]), case)


def test_its_memory_does_not_multiply_truths_by_classes():
    truths, cells, classes = 100, 8400, 500
    shapes = [((1, cells, 64), "f4"), ((1, cells, classes), "f4"), ((1, truths, 4), "f4"), ((1, truths), "i4")]
    step = jax.jit(jax.grad(lambda *arrays: sum(ops.task_aligned_loss(*arrays, 640)), (0, 1)))
    memory = step.lower(*(jax.ShapeDtypeStruct(*each) for each in shapes)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 4 * cells * (12 * truths + 4 * classes)


def test_logits_for_another_size_are_refused():
    with pytest.raises(
        jdl.ShapeError, match=r"96x192 with strides \(8, 16, 32\) needs box_logits \[N, 378, 4 \* bins\]"
    ):
        ops.task_aligned_loss(*arguments(PLAIN), (96, 192))


def test_strides_in_the_wrong_order_are_refused():
    with pytest.raises(jdl.ShapeError, match="the finest map must come first"):
        ops.task_aligned_loss(*arguments(PLAIN), SIZE, strides=(32, 16, 8))


def test_a_label_that_is_no_class_gives_no_weights():
    box = np.float32([[[0, 0, 8, 8]]])
    assert np.isnan(
        jax.jit(ops.task_aligned_assignment)(box, np.ones((1, 1, 2)), box[0, :, 2:] / 2, box, [[2]]).weight
    ).all()


def test_a_nan_hides_no_other_detection():
    kept = ops.top_detections(np.zeros((1, 2, 4)), np.array([[[np.nan, 0.1], [0.9, 0.2]]]), max_detections=1)
    assert (kept.box_index.item(), kept.class_id.item()) == (1, 0)


def test_the_grid_rounds_up_and_goes_by_map_row_and_column():
    points, strides = ops.grid_points((5, 9), [4, 8])
    assert points.tolist() == [[2, 2], [6, 2], [10, 2], [2, 6], [6, 6], [10, 6], [4, 4], [12, 4]]
    assert strides.tolist() == [4] * 6 + [8] * 2
