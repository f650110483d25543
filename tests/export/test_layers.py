"""The layers of other backbones and of DETRs export, and so do the arrays of each task."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jdl
from jdl import nn, ops
from tests.export.runtimes import in_onnx_runtime
from tests.formats.onnx_files import Builder, runtime
from tests.support import assert_close, normal

SHAPE = (8, 12, 4)
SLOW = pytest.mark.exhaustive


def grouped():
    return nn.C2f(4, 8, norm=functools.partial(nnx.GroupNorm, num_groups=2), rngs=nnx.Rngs(0))


def resnet():
    backbone = nn.ResNet(18, strides=(8, 16), width=2, rngs=nnx.Rngs(0))
    neck = nn.FPN([4, 8], 4, extra_levels=1, rngs=nnx.Rngs(1))
    return nnx.Sequential(
        lambda x: ops.resize(x[..., :3], (32, 48), rule="pytorch"), backbone, lambda maps: [*maps], neck
    )


def sampled(**options):
    return lambda: lambda x: ops.grid_sample(x, x[:, :3, :5, :2], **options)


class Decoder(nnx.Module):
    def __init__(self):
        self.selection = nn.QuerySelection(4, 3, count=5, rngs=nnx.Rngs(0))
        self.attention = nn.DeformableAttention(4, 2, num_heads=2, rngs=nnx.Rngs(1))
        self.among_queries = nnx.MultiHeadAttention(2, 4, decode=False, rngs=nnx.Rngs(2))

    def __call__(self, x):
        maps = [x + ops.sine_position_embedding(x.shape[1:3], 4)[None], ops.max_pool(x, 2)]
        queries, boxes, _ = self.selection(maps)
        return self.attention(self.among_queries(queries), maps, *jnp.split(jax.nn.sigmoid(boxes), 2, 2))


LAYERS = {
    "grid_sample": sampled(),
    "group norm": grouped,
    "a DETR's decoder": Decoder,
    "ResNet and FPN": resnet,
    "nearest, reflection": sampled(mode="nearest", padding_mode="reflection", align_corners=True),
}


@pytest.mark.parametrize("name", [pytest.param(name, marks=[SLOW] * (at > 0)) for at, name in enumerate(LAYERS)])
def test_a_layer_matches_at_any_batch_and_opens_again(tmp_path, name):
    (model := nnx.Sequential(LAYERS[name]())).eval()
    jdl.export_onnx(model, path := tmp_path / "m.onnx", input_shape=SHAPE, dynamic_batch=True)
    x = normal(0, 4, *SHAPE)
    wanted = jax.tree.leaves(jax.jit(model.__call__)(x))
    again = [y.transpose(0, 2, 3, 1) if y.ndim == 4 else y for y in jax.jit(jdl.load(path).__call__)(x)]
    for got, reopened, want in zip(in_onnx_runtime(path, x), again, wanted, strict=True):
        assert_close(got, want, 1e-4)
        assert_close(reopened, want, 1e-4)


def test_the_raw_maps_of_an_imported_model_keep_their_layout(tmp_path):
    b = Builder((1, 4, *SHAPE[:2]))
    jdl.export_onnx(jdl.load(first := b.save(tmp_path / "a.onnx", b.conv("images", 4, 3))), tmp_path / "b.onnx")
    assert_close(runtime(tmp_path / "b.onnx", IMAGES)[0], runtime(first, IMAGES)[0])


def decode(task, x, size):
    rows = x.reshape(len(x), -1, 12)
    boxes = ops.convert_boxes(rows[..., :4] / 2 + 0.25, "cxcywh", "xyxy")
    extras = {
        "segment": (rows[..., 6:10], x - 0.5),
        "pose": (rows[..., 6:].reshape(len(x), -1, 2, 3),),
        "obb": (jnp.concatenate([(rows[..., :4] / 2 + 0.25) * np.float32([[size[::-1] * 2]]), rows[..., 6:7]], 2),),
    }
    return boxes, rows[..., 4:6], *extras[task]


def spec_of(task, **fields):
    return jdl.DetectorSpec(input_shape=SHAPE, decode=functools.partial(decode, task), task=task, **fields)


IMAGES = np.random.default_rng(0).random((2, *SHAPE), np.float32)


@pytest.mark.parametrize("task", ["segment", "pose", "obb"])
def test_an_export_opens_again_as_its_task(tmp_path, task):
    jdl.export_onnx(lambda x: x, path := tmp_path / "m.onnx", detector_spec=spec_of(task), dynamic_batch=True)
    spec = (again := jdl.load(path)).detector_spec
    assert spec.task == task
    got, want = jax.jit(lambda x: (spec.decode(again(x), SHAPE[:2]), decode(task, x, SHAPE[:2])))(IMAGES)
    jax.tree.map(assert_close, got, want)


@pytest.mark.parametrize(("task", "fields"), [("segment", {"best_class": True}), ("pose", {"distance_exponent": 0.6})])
def test_nms_carries_the_tasks_values(tmp_path, task, fields):
    spec = spec_of(task, score_threshold=0.6, **fields)
    jdl.export_onnx(lambda x: x, path := tmp_path / "m.onnx", detector_spec=spec, nms=True)
    rows, *prototypes = in_onnx_runtime(path, IMAGES[:1])
    boxes, scores, values, *shared = map(np.asarray, jax.jit(spec.decode, static_argnums=1)(IMAGES[:1], SHAPE[:2]))
    cells = abs(rows[:, None, 3:7] - boxes[0]).sum(2).argmin(1)
    assert len(rows) > 3 and rows[:, 2].min() > 0.6
    assert_close(rows[:, 7:], values[0, cells].reshape(len(rows), -1))
    assert (rows[:, 1] == scores[0, cells].argmax(1)).all() == spec.best_class
    jax.tree.map(assert_close, [each.transpose(0, 3, 1, 2) for each in prototypes], shared)
    with pytest.warns(jdl.JdlWarning, match="is cut before its NMS"):
        again = jdl.load(path).detector_spec
    assert (again.task, again.score_threshold, again.iou_threshold) == (task, 0.6, 0.45)


def test_nms_of_rotated_boxes_is_refused(tmp_path):
    with pytest.raises(jdl.JdlError, match="no NMS of rotated boxes"):
        jdl.export_onnx(lambda x: x, tmp_path / "m.onnx", detector_spec=spec_of("obb"), nms=True)
