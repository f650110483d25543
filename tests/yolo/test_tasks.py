"""Masks, keypoints and rotated boxes: the heads, their decoder and loss, their state dicts, and refitting."""

import dataclasses
import functools
import json

import jax
import numpy as np
import pytest
from flax import nnx

import jdl
from jdl import nn, yolo
from jdl._base.skeleton import Skeleton
from jdl._modules.state_dicts import read_tensors
from jdl._modules.trainable import Refit, trainable
from jdl.models.best_onnx import write_best_onnx
from tests.nn import test_blocks as blocks
from tests.support import DATA, assert_close, needs_reference, normal, randomised
from tests.yolo.test_networks import TOLERANCE, ZOO, numbered_state_dict, stored

TASKS = {"seg": "segment", "pose": "pose", "obb": "obb"}
EXTRAS = {"segment": "coefficients", "pose": "keypoint_logits", "obb": "angle_logits"}
MODELS = [f"{family}-{task}" for family in ("yolo11n", "yolo26n") for task in TASKS]
NARROW = {"features": (8, 8, 16, 16, 32), "depth": 0.1}


@pytest.mark.parametrize("name", ["seg-merged", "pose-no-visibility", "obb-one-to-one"])
@pytest.mark.exhaustive
def test_a_specs_loss_has_the_reference_terms(name):
    case, task = np.load(DATA / "tasks" / f"{name}.npz"), TASKS[name.split("-")[0]]
    size, boxes, extras = tuple(case["size"].tolist()), case["boxes"], case[EXTRAS[task]]
    outputs = [case["box_logits"], case["class_logits"], extras.reshape(*extras.shape[:2], -1)]
    options = {}
    if task == "segment":
        outputs, target = [*outputs, case["prototypes"]], case["masks"] > 0
    elif task == "pose":
        options, target = {"keypoints": extras.shape[2:], "sigmas": case["sigmas"]}, case["keypoints"]
    else:
        boxes, target = np.zeros_like(boxes[..., :4]), boxes * np.float32([*size[::-1] * 2, 1])
    spec = yolo.detector_spec((*size, 3), task=task, nms=bool(case["keep"] > 1), **options)
    terms = jax.jit(lambda outputs: list(spec.loss(outputs, boxes, case["labels"], size, target).values()))(outputs)
    assert_close(terms, case["terms"], 1e-4)


def test_a_mask_head_against_numpy():
    head = randomised(nn.MaskHead([4, 3, 2], 5, prototypes="all", epsilon=blocks.EPSILON, rngs=nnx.Rngs(0)))
    for seed, branch in enumerate(head.layers):
        branch.layers[2].kernel[...] = normal(seed, 1, 1, 5, 5)
    conv, maps, part = blocks.conv, blocks.pyramid(blocks.X), head.prototypes
    cells = [
        conv(c, conv(b, conv(a, x)), "linear")
        for (a, b, c), x in zip([e.layers for e in head.layers], maps, strict=True)
    ]
    coarse = blocks.doubled(conv(part.refine[1], maps[2]), maps[1])
    y = conv(part.enter, conv(part.fuse, maps[0] + blocks.doubled(conv(part.refine[0], maps[1]) + coarse, maps[0])))
    y = np.einsum("nhwi,abio->nhawbo", y, blocks.value(part.upsample.kernel)).reshape(2, 12, 20, 4)
    y = conv(part.project, conv(part.smooth, y + blocks.value(part.upsample.bias)))
    coefficients, prototypes = jdl.for_inference(nnx.Sequential(blocks.pyramid, head))(blocks.X)
    assert_close(coefficients, blocks.flattened(cells).reshape(2, -1, 5))
    assert_close(prototypes, y)


def test_masks_keep_their_place_at_a_size_that_the_finest_stride_does_not_divide():
    size = 12, 20  # The map of 2x3 cells covers 16x24 pixels, and so do its prototypes.
    spec = yolo.detector_spec((*size, 3), strides=[8], task="segment")
    is_set = np.zeros((1, 4, 6, 1), bool)
    is_set[:, :2, :4] = True
    cells = [np.full((1, 6, width), value, np.float32) for width, value in ((4, 1.5), (1, 9), (1, 1))]
    outputs = [*cells, np.where(is_set, 20, -20).astype(np.float32)]
    _, _, coefficients, prototypes = jax.jit(spec.decode, static_argnums=1)(outputs, size)
    whole = np.float32([[[0, 0, 1, 1]]])
    mask = jax.jit(jdl.ops.assemble_masks, static_argnums=3)(coefficients[:, :1], prototypes, whole, size)[0, 0]
    assert (mask.any(1).sum(), mask.any(0).sum()) == (8, 16)
    loss = jax.jit(lambda masks: spec.loss(outputs, whole, np.array([[0]]), size, masks)["mask"])
    truth = is_set[None, :, :3, :5, 0]
    assert loss(truth) < 1e-4 < loss(~truth)


@needs_reference
@pytest.mark.exhaustive
@pytest.mark.parametrize("name", MODELS)
def test_a_state_dict_gives_pytorchs_outputs(name, tmp_path):
    folder, task = ZOO / "tasks" / name, TASKS[name.split("-")[1]]
    jdl.save(jdl.load(folder / "weights.safetensors"), tmp_path / "copy.safetensors")
    model = jdl.load(tmp_path / "copy.safetensors")
    assert model.detector_spec.task == task
    x, expected = stored(folder)
    keys = ["box_logits", "class_logits", EXTRAS[task]]
    want = [expected[key].swapaxes(1, 2) for key in keys] + [expected["prototypes"] for _ in range(task == "segment")]
    jax.tree.map(functools.partial(assert_close, tolerance=TOLERANCE), jdl.for_inference(model)(x), tuple(want))
    if isinstance(model, yolo.YOLO26):
        maps = [expected[f"layer_{index}"] for index in (16, 19, 22)]
        many = jdl.for_inference(functools.partial(lambda head, _: head(maps), model.one_to_many_head))(x)
        for got, key in zip(many, keys, strict=False):
            assert_close(got, expected[f"many_{key}"].swapaxes(1, 2), TOLERANCE)

    boxes, scores, extras, *_ = jax.device_get(jax.jit(model.detector_spec.decode, static_argnums=1)(want, (128, 160)))
    boxes = boxes * np.float32([160, 128] * 2)
    centred = extras[..., :4] if task == "obb" else np.asarray(jdl.ops.convert_boxes(boxes, "xyxy", "cxcywh"))
    extras = extras[..., 4:] if task == "obb" else extras * np.float32([160, 128, 1] if task == "pose" else 1)
    extras = extras.reshape(1, 420, -1)
    if isinstance(model, yolo.YOLO11):
        tolerance = 2e-3 if task == "pose" else TOLERANCE  # Pixels multiply a logit's error by up to 64.
        assert_close(np.concatenate([centred, scores, extras], 2), expected["output_0"].swapaxes(1, 2), tolerance)
    else:  # Each of its rows is one of the cells.
        cells = np.concatenate([centred if task == "obb" else boxes, extras], 2)[0]
        rows = np.delete(expected["output_0"][0], [4, 5], 1)
        assert np.abs(cells[:, None] - rows).max(2).min(0).max() < 0.01
    check_results(folder, model.detector_spec, want)


def check_results(folder, spec, outputs):
    """Starts from the stored logits, since these untrained networks magnify any difference between resizers."""
    results = json.loads((folder / "detections.json").read_text())
    want, rule = results["detections"], results["decode"]
    spec = dataclasses.replace(spec, input_shape=(128, 160, 3))
    predictor = jdl.for_inference(lambda x: [each + 0 * x.mean() for each in outputs], detector_spec=spec)
    thresholds = {name: rule[name] for name in ("score_threshold", "iou_threshold") if name in rule}
    found = jdl.detect(predictor, np.zeros((576, 768, 3), np.uint8), **thresholds)
    if folder.name == "yolo11n-obb":  # jdl's NMS is greedy and exact, so it keeps Ultralytics' boxes and more.
        assert len(found) == 30
        found = found[np.abs(found.confidence[:, None] - [each["score"] for each in want]).argmin(0)]
    assert found.class_id.tolist() == [each["class"] for each in want]
    assert_close(found.confidence, [each["score"] for each in want])
    limits = {"box": [768, 576] * 2, "keypoints": [768, 576, 1]}  # Ultralytics clips these, and jdl does not.
    for key, got in {"box": found.xyxy, "keypoints": found.keypoints, "xywhr": found.xywhr}.items():
        if key in want[0]:
            got = got.clip(0, limits[key]) if key in limits else got
            np.testing.assert_allclose(got, [each[key] for each in want], 0, 0.01)
    if spec.task == "segment":
        assert (found.mask != np.load(folder / "masks.npz")["masks"]).sum() <= 10


@needs_reference
@pytest.mark.exhaustive
@pytest.mark.parametrize("name", MODELS[:3])
def test_a_state_dict_of_the_published_width(name, tmp_path):
    plain, folder = ZOO / "generated" / "yolo11n", ZOO / "tasks" / name
    np.savez(
        tmp_path / "n.npz",
        **read_tensors(plain / "weights.safetensors"),
        **read_tensors(folder / "full-width.safetensors"),
    )
    model = jdl.load(tmp_path / "n.npz")
    want = np.load(folder / "full-width.npz")
    _, _, extras, *prototypes = jdl.for_inference(model)(stored(plain)[0])
    assert_close(extras, want[EXTRAS[model.head.task]].swapaxes(1, 2), TOLERANCE)
    assert_close(prototypes, [want[key] for key in want if key == "prototypes"], TOLERANCE)


@pytest.mark.exhaustive
def test_a_state_dict_of_any_width_asks_only_for_what_it_cannot_tell(tmp_path):
    def build(**options):
        options |= {"task": "pose", "keypoints": (4, 3), "features": (8, 8, 16, 24, 40), "depth": 0.25}
        return nnx.eval_shape(lambda: yolo.YOLOv8(2, rngs=nnx.Rngs(0), **options))

    tensors = numbered_state_dict(build())
    np.savez(path := tmp_path / "pose.npz", **tensors)
    with pytest.raises(jdl.WeightsError, match=r"12 values a cell .* --keypoints 4x3 or --keypoints 6x2"):
        jdl.load(path)
    jdl.load_state_dict(linear := build(sppf_activation="linear"), path)
    jdl.save(linear, tmp_path / "linear.safetensors")
    for model, activation in (
        (jdl.load(path, keypoints=(4, 3)), "swish"),
        (jdl.load(tmp_path / "linear.safetensors"), "linear"),
    ):
        assert model.detector_spec == linear.detector_spec
        assert model.backbone.layers[9].reduce.activation == activation
        assert [leaf.ravel()[0] for leaf in jax.device_get(jax.tree.leaves(nnx.state(model)))] == [*range(len(tensors))]


class Small(nnx.Module):
    def __init__(self, bins=2, **options):
        self.stem = nn.ConvBlock(3, 8, 8, strides=8, padding=0, rngs=nnx.Rngs(0))
        self.head = nn.DecoupledHead([8], 2, bins=bins, rngs=nnx.Rngs(1), **options)
        self.detector_spec = yolo.detector_spec((16, 24, 3), strides=[8])

    def __call__(self, x):
        return self.head([self.stem(x)])


def refitted(model, task, skeleton=None):
    return trainable(model).refitted(Refit((0, 1), None, "auto", None, {}, print, None, task=task, skeleton=skeleton))


def decoded(model):
    x = normal(0, 1, 16, 24, 3)
    return jax.device_get(nnx.jit(lambda model: model.detector_spec.decode(model(x), (16, 24)))(model))


@pytest.mark.parametrize("bins", [1, 2])
def test_a_new_head_starts_from_the_detectors_boxes(bins):
    model = refitted(randomised(Small(bins)), "detect")
    want = decoded(model)
    *got, keypoints = decoded(refitted(model, "pose", Skeleton(2, has_visibility=False)))
    jax.tree.map(assert_close, tuple(got), want)
    centres = [[[(column + 0.5) / 3, (row + 0.5) / 2]] * 2 for row in range(2) for column in range(3)]
    assert_close(keypoints, [centres])
    *got, xywhr = decoded(refitted(model, "obb"))
    assert_close(np.abs(xywhr[..., 2:4]), np.abs(want[0][..., 2:] - want[0][..., :2]) * [24, 16])
    assert_close(xywhr[..., 4], np.zeros((1, 6)))


def test_refitting_keeps_a_head_that_fits_and_replaces_any_other_in_the_models_style():
    model = randomised(refitted(Small(norm=functools.partial(nnx.GroupNorm, num_groups=1)), "pose", Skeleton(3)))
    same = refitted(model, "pose", Skeleton(3, sigmas=(0.1, 0.2, 0.3)))
    jax.tree.map(np.testing.assert_array_equal, nnx.state(same), nnx.state(model))
    assert same.detector_spec.loss.head.sigmas == (0.1, 0.2, 0.3)
    for stated, want in (((1 / 3,) * 3, (0.1, 0.2, 0.3)), ((0.4,) * 3, (0.4,) * 3)):  # A Dataset fills in 1 / points.
        assert refitted(same, "pose", Skeleton(3, sigmas=stated)).detector_spec.loss.head.sigmas == want
    other = refitted(same, "pose", Skeleton(5))
    assert other.detector_spec.loss.head.sigmas is None
    assert decoded(other)[2].shape == (1, 6, 5, 3)
    assert isinstance(other.head.task_head.layers[0].layers[0].norm, nnx.GroupNorm)
    plain = refitted(model, "detect")
    assert (plain.head.task_head, plain.detector_spec) == (None, Small().detector_spec)


def test_refitting_leaves_a_branch_and_a_loss_of_your_own_alone():
    model = Small(extra_outputs=4)
    model.detector_spec = yolo.detector_spec((16, 24, 3), strides=[8], task="pose", keypoints=(2, 2))
    assert refitted(model, "pose", Skeleton(2, has_visibility=False)).head.task_head is None
    model.detector_spec = dataclasses.replace(model.detector_spec, loss=lambda *_: {})
    with pytest.raises(jdl.JdlError, match="a loss of your own for 'pose'"):
        refitted(model, "obb")


@pytest.mark.exhaustive
@pytest.mark.parametrize(("kind", "task"), [(yolo.YOLO26, "segment"), (yolo.YOLOv8, "pose")])
def test_a_refitted_network_is_saved_and_built_again(kind, task, tmp_path):
    skeleton = Skeleton(2, sigmas=(0.1, 0.2)) if task == "pose" else None
    model = refitted(kind(2, input_size=(32, 64), **NARROW, rngs=nnx.Rngs(0)), task, skeleton)
    jdl.save(model, tmp_path / "model.safetensors")
    copy = jdl.load(tmp_path / "model.safetensors")
    assert copy.detector_spec == model.detector_spec
    jax.tree.map(np.testing.assert_array_equal, nnx.state(copy), nnx.state(model))


def test_outputs_and_targets_of_another_task_are_refused():
    spec = yolo.detector_spec((8, 8, 3), strides=[8], task="pose", keypoints=(2, 3))
    logits = np.zeros((1, 1, 4), np.float32), np.zeros((1, 1, 1), np.float32)
    with pytest.raises(jdl.ShapeError, match="must return 3 arrays"):
        spec.decode(logits, (8, 8))
    with pytest.raises(jdl.ShapeError, match=r"needs \[N, K, 6\] .* keypoints=\(2, 3\), not \[1, 1, 4\]"):
        spec.decode((*logits, logits[0]), (8, 8))
    with pytest.raises(jdl.JdlError, match=r"\*batch\[3:\]"):
        spec.loss(logits, logits[0], np.zeros((1, 1), int), (8, 8))


@pytest.mark.exhaustive
def test_best_onnx_gives_the_networks_prototypes_at_any_size(tmp_path):
    size = 60, 100
    model = randomised(yolo.YOLOv8(2, task="segment", input_size=size, **NARROW, rngs=nnx.Rngs(0)))
    model.eval()
    write_best_onnx(model, tmp_path / "best.onnx")
    x = np.abs(normal(0, 1, *size, 3))
    want, got = (
        each.detector_spec.decode(jdl.for_inference(each)(x), size)[3]
        for each in (model, jdl.load(tmp_path / "best.onnx"))
    )
    assert got.shape == (1, 15, 25, 32)
    assert_close(got, want, TOLERANCE)
