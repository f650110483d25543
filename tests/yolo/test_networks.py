"""The anchor-free YOLOs and SSDLite: their published sizes, their originals' outputs, and their life in jdl."""

import dataclasses
import functools
import json

import jax
import numpy as np
import onnx
import onnxruntime
import pytest
from flax import nnx

import jdl
from jdl import nn, yolo
from jdl._modules.state_dicts import read_tensors
from jdl.yolo import state_dicts
from tests.support import REFERENCE, assert_close, needs_reference, normal, randomised

ZOO = REFERENCE / "zoo"
TOLERANCE = 3e-4

# The authors' counts of parameters for 80 classes. YOLOv8's and YOLO11's include the 16 numbers of the bins.
PUBLISHED = {
    yolo.YOLOv8: {"n": 3_157_200, "s": 11_166_560, "m": 25_902_640, "l": 43_691_520, "x": 68_229_648},
    yolo.YOLO11: {"n": 2_624_080, "s": 9_458_752, "m": 20_114_688, "l": 25_372_160, "x": 56_966_176},
    yolo.YOLO26: {"n": 2_572_280, "s": 10_009_784, "m": 21_896_248, "l": 26_299_704, "x": 58_993_368},
    yolo.YOLOX: {"nano": 912_159, "tiny": 5_055_855, "s": 8_968_255, "m": 25_326_495, "l": 54_208_895, "x": 99_071_455},
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", PUBLISHED)
def test_every_scale_has_its_published_size(kind):
    for scale, count in PUBLISHED[kind].items():
        model = nnx.eval_shape(lambda: kind(80, scale=scale, rngs=nnx.Rngs(0)))  # noqa: B023
        parameters = sum(leaf.size for leaf in jax.tree.leaves(nnx.state(model, nnx.Param)))
        assert parameters + 16 * (kind in (yolo.YOLOv8, yolo.YOLO11)) == count, scale


def stored(folder):
    expected = np.load(folder / "expected.npz")
    pixels = json.loads((folder / "about.json").read_text())["input"]
    return ((expected["pixels"] - np.float32(pixels["mean"])) / np.float32(pixels["std"]))[None], expected


@needs_reference
@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["yolov8n", "yolo11n", "yolo26n", "ssdlite320-mobilenet-v3"])
def test_a_state_dict_gives_pytorchs_logits(name, tmp_path):
    model = jdl.load(ZOO / "generated" / name / "weights.safetensors")
    x, expected = stored(ZOO / "generated" / name)
    is_yolo = "box_logits" in expected
    want = (
        [expected[key].swapaxes(1, 2) for key in ("box_logits", "class_logits")]
        if is_yolo
        else [expected["output_0"], expected["output_1"]]
    )
    jdl.save(model, tmp_path / "copy.safetensors")
    copy = jdl.load(tmp_path / "copy.safetensors")
    assert type(copy) is type(model)
    for outputs in (nnx.jit(lambda model: model(x))(model), jdl.for_inference(model)(x), jdl.for_inference(copy)(x)):
        for got, wanted in zip(outputs, want, strict=True):
            assert_close(got, wanted, TOLERANCE)
    assert jdl.export_onnx(model, tmp_path / "model.onnx", input_shape=x.shape[1:], dynamic_batch=True) < TOLERANCE
    if not is_yolo:
        assert_close(model.priors * 320, expected["anchors"])
        return
    dump = {key: expected[key] for key in expected if key.startswith("layer_")}
    comparison = jdl.compare(model, {"input": x, **dump})
    assert (comparison.matches, len(comparison.layers)) == (True, len(dump))

    boxes, scores = model.detector_spec.decode(want, x.shape[1:3])
    boxes = boxes * np.float32([[[160, 128] * 2]])
    if name == "yolo26n":
        kept = jdl.ops.top_detections(boxes, scores)
        assert_close(kept.scores, expected["output_0"][..., 4], TOLERANCE)
        rows = np.concatenate([kept.boxes, kept.scores[..., None], kept.class_id[..., None]], -1)[0]
        assert np.abs(rows[:, None] - expected["output_0"]).max(2).min(0).max() < 0.01  # Near ties change places.
    else:
        decoded = np.concatenate([jdl.ops.convert_boxes(boxes, "xyxy", "cxcywh"), scores], -1)
        assert_close(decoded, expected["output_0"].swapaxes(1, 2), TOLERANCE)


@needs_reference
@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["yolov8n", "yolo11n", "yolo26n", "ssdlite320-mobilenet-v3"])
def test_a_state_dict_may_have_a_prefix_but_nothing_unknown_or_missing(name, tmp_path):
    tensors = {
        f"module.{key}": value for key, value in read_tensors(ZOO / "generated" / name / "weights.safetensors").items()
    }
    lost = max(key for key in tensors if key.endswith("running_var"))
    tensors["module.extra.weight"] = tensors.pop(lost)
    np.savez(tmp_path / "weights.npz", **tensors)
    with pytest.raises(jdl.WeightsError, match=r"unknown tensors \(1\): .*extra.weight; lacks tensors \(1\) .*\.var"):
        jdl.load(tmp_path / "weights.npz")


def numbered_state_dict(model):
    """Each tensor holds the place of its variable in the model."""
    theirs = {ours: f"model.{name}" for name, ours in state_dicts.layer_names(model).items()}
    words = {"kernel": "weight", "scale": "weight", "bias": "bias", "mean": "running_mean", "var": "running_var"}
    tensors = {}
    for (*path, last), variable in nnx.to_flat_state(nnx.state(model)):
        shape = np.take(variable.shape, (3, 2, 0, 1)) if last == "kernel" else variable.shape
        tensors[f"{theirs['.'.join(map(str, path))]}.{words[last]}"] = np.full(shape, len(tensors), np.float16)
    return tensors


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("kind", "scale"), [(yolo.YOLOv8, "m"), (yolo.YOLO11, "l"), (yolo.YOLO26, "m"), (yolo.YOLO11, "s")]
)
def test_a_state_dict_tells_its_scale_and_its_classes(kind, scale, tmp_path):
    model = nnx.eval_shape(lambda: kind(5, scale=scale, class_features=24, rngs=nnx.Rngs(0)))
    tensors = numbered_state_dict(model)
    np.savez(tmp_path / "weights.npz", **tensors)
    loaded = jdl.load(tmp_path / "weights.npz")
    assert (type(loaded), loaded.scale, loaded.head.num_classes) == (kind, scale, 5)
    assert [leaf.ravel()[0] for leaf in jax.device_get(jax.tree.leaves(nnx.state(loaded)))] == list(range(len(tensors)))


def yolox_convolutions(model):
    """In the order of the original's forward pass."""

    def of(module):
        if isinstance(module, nn.ConvBlock):
            return [module]
        order = {nn.C3: "enter bypass blocks join", nn.Bottleneck: "reduce expand", nn.SPPF: "reduce join"}
        order |= {nn.Focus: "conv", nn.SeparableConv: "depthwise pointwise", nnx.Sequential: "layers"}
        parts = [getattr(module, name) for name in order[type(module)].split()] if type(module) in order else module
        return [each for part in parts for each in of(part)]

    neck, head = model.neck, model.head
    top_down = [(neck.laterals[i], neck.top_down[i]) for i in (1, 0)]
    heads = zip(model.stems, head.class_layers, head.box_layers, strict=True)
    return of([model.backbone.layers, top_down, list(zip(neck.downsamples, neck.bottom_up, strict=True)), list(heads)])


@needs_reference
@pytest.mark.exhaustive
def test_yolox_nano_with_the_kernels_of_its_export():
    folder = ZOO / "models" / "yolox-nano"
    graph = onnx.load(folder / "model.onnx").graph
    arrays = {each.name: onnx.numpy_helper.to_array(each) for each in graph.initializer}
    pairs = iter([arrays[name] for name in node.input[1:]] for node in graph.node if node.op_type == "Conv")
    model = nnx.eval_shape(lambda: yolo.YOLOX(80, rngs=nnx.Rngs(0)))
    paths = {id(node): ".".join(map(str, path)) for path, node in nnx.iter_graph(model)}
    tensors = {}
    for block in yolox_convolutions(model):
        kernel, bias = next(pairs)
        if block.kernel.shape[3] == 5:  # The export has a convolution of its own for the objectness.
            kernel, bias = map(np.concatenate, zip((kernel, bias), next(pairs), strict=True))
        norm = {"weight": 1, "bias": bias, "running_mean": 0, "running_var": 1 - 1e-3}
        own = (
            {f"norm.{key}": np.zeros_like(bias) + value for key, value in norm.items()}
            if block.norm
            else {"bias": bias}
        )
        tensors |= {f"{paths[id(block)]}.{key}": value for key, value in (own | {"weight": kernel}).items()}
    assert next(pairs, None) is None
    jdl.load_state_dict(model, tensors)

    x, expected = stored(folder)
    boxes, classes = jdl.for_inference(model.raw)(x)
    got = np.concatenate([boxes[..., :4], jax.nn.sigmoid(boxes[..., 4:]), jax.nn.sigmoid(classes)], -1)
    assert_close(got, expected["output_0"], TOLERANCE)

    # The stored pixels are resized already, so cutting off their padding leaves no resizer to differ.
    want = json.loads((folder / "detections.json").read_text())
    found = jdl.detect(jdl.for_inference(model), expected["pixels"][:312, :, ::-1], score_threshold=0.5)
    best = [each for each in want["detections"] if each["score"] > 0.5]
    assert found.class_id.tolist() == [each["class"] for each in best]
    assert_close(found.xyxy / np.tile(want["placement"]["scale_xy"], 2), [each["box"] for each in best], TOLERANCE)
    assert_close(found.confidence, [each["score"] for each in best], TOLERANCE)


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", [yolo.YOLOX, yolo.YOLOv8, yolo.YOLO26, jdl.ssd.SSDLite])
def test_a_network_trains_on_new_classes_and_its_run_opens_and_exports(kind, tmp_path):
    size = {} if kind is jdl.ssd.SSDLite else {"input_size": (48, 80)}
    model = kind(7, rngs=nnx.Rngs(0), **({} if size else {"width": 0.25}))
    data = jdl.data.Dataset([jdl.demo.scene(seed) for seed in range(2)], jdl.demo.NAMES)
    options = {"steps": 2, "batch_size": 2, "devices": 1, "validations": 1, "log": None}
    result = jdl.train(model, data, tmp_path / "run", validation=data, **options, **size)
    before, after = (jax.tree.leaves(nnx.state(each, nnx.Param))[0] for each in (model, result.model))
    assert not np.array_equal(before, after)

    loaded = jdl.load(tmp_path / "run")
    assert loaded.class_names[-3:] == jdl.demo.NAMES
    assert loaded.detector_spec.input_shape[:2] == size.get("input_size", (320, 320))
    x = normal(0, 1, *loaded.detector_spec.input_shape)
    want = result.model.detector_spec.decode(jdl.for_inference(result.model)(x), x.shape[1:3])
    jdl.save(loaded, tmp_path / "model.onnx")
    got = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"input": x.transpose(0, 3, 1, 2)})
    for pair in zip(got, want, strict=True):
        assert_close(*pair, TOLERANCE)


def test_yolox_joins_its_objectness_to_its_classes_without_overflow():
    model = nnx.eval_shape(lambda: yolo.YOLOX(3, rngs=nnx.Rngs(0)))
    boxes, classes = normal(0, 1, 4, 5), normal(1, 1, 4, 3)
    boxes[0, :2, 4], classes[0, :2, 0] = (-200, 200), (200, 200)
    model.raw = lambda x: (boxes, classes)
    distances, logits = model(None)
    sigmoid = lambda z: np.exp(-np.logaddexp(0, -z.astype(float)))  # noqa: E731
    assert np.isfinite(logits).all()
    assert_close(jax.nn.sigmoid(logits), sigmoid(boxes[..., 4:]) * sigmoid(classes))
    assert_close(distances[..., :2] + distances[..., 2:], np.exp(boxes[..., 2:4]))
    assert_close(0.5 + (distances[..., 2:] - distances[..., :2]) / 2, boxes[..., :2])


@pytest.mark.exhaustive
def test_yolo26_trains_its_neck_through_the_one_to_many_head_alone():
    model = yolo.YOLO26(3, rngs=nnx.Rngs(0))
    model.backbone, model.neck = nnx.Sequential(), nnx.Sequential()
    maps = [normal(0, 2, 2, 3, features) for features in (64, 128, 256)]

    @jax.jit
    def gradient_norms(maps):
        outputs, pull = jax.vjp(lambda maps: nnx.clone(model)(maps), maps)
        picks = [tuple(y * (i == index) for i, y in enumerate(outputs)) for index in range(4)]
        return [abs(pull(pick)[0][0]).sum() > 0 for pick in picks]

    assert gradient_norms(maps) == [False, False, True, True]


def test_a_detector_that_needs_no_nms_keeps_overlapping_boxes():
    def model(x):
        return jax.numpy.array([[[1, 1, 3, 1], [2, 1, 2, 1.1]]]), jax.numpy.ones((1, 2, 1))

    for nms, count in ((True, 1), (False, 2)):
        spec = yolo.detector_spec((8, 16, 3), strides=[8], nms=nms)
        assert len(jdl.detect(jdl.for_inference(model, detector_spec=spec), np.zeros((8, 16)))) == count


@pytest.mark.exhaustive
def test_a_saved_network_keeps_its_conventions_but_not_a_decoder_of_your_own(tmp_path):
    model = randomised(yolo.YOLOX(2, input_size=(32, 64), rngs=nnx.Rngs(0)))
    model.detector_spec = dataclasses.replace(model.detector_spec, mean=(0.1, 0.2, 0.3), letterbox=False)
    jdl.save(model, tmp_path / "model.safetensors")
    assert jdl.load(tmp_path / "model.safetensors").detector_spec == model.detector_spec
    model.detector_spec = dataclasses.replace(model.detector_spec, decode=lambda outputs, size: outputs)
    jdl.save(model, tmp_path / "model.safetensors")
    with pytest.raises(jdl.WeightsError, match="no architecture that this jdl can build"):
        jdl.load(tmp_path / "model.safetensors")


def test_a_synchronised_batch_norm_has_the_originals_settings():
    norm = functools.partial(jdl.nn.BatchNorm, axis_name="batch")
    made = nnx.eval_shape(lambda: jdl.yolo.YOLOv8(1, norm=norm, rngs=nnx.Rngs(0))).backbone.layers[0].norm
    assert (made.epsilon, made.momentum, made.axis_name) == (1e-3, 0.97, "batch")
