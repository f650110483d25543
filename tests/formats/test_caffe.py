"""A Caffe SSD against NumPy, its conversion to ONNX, and its errors."""

import jax
import numpy as np
import pytest

import jdl
from tests.cli.running import run
from tests.formats.caffe_files import BLOBS, PROTOTXT, caffemodel, forward, write
from tests.formats.onnx_files import runtime
from tests.support import DATA, assert_close, normal

X = normal(0, 2, 12, 20, 3)
PIXELS = np.random.default_rng(0).integers(0, 256, (12, 20, 3), np.uint8)


def decoded(x):
    codes, scores, table = (y[0] for y in forward(x[None]))
    priors, variances = table.reshape(2, -1, 4)
    codes = codes.reshape(-1, 4) * variances
    sizes = priors[:, 2:] - priors[:, :2]
    centres = priors[:, :2] + sizes * (0.5 + codes[:, :2])
    halves = sizes * np.exp(codes[:, 2:]) / 2
    return np.concatenate([centres - halves, centres + halves], 1), scores.reshape(-1, 3) * [0, 1, 1]


def test_outputs(tmp_path):
    model = jdl.load(*write(tmp_path))
    assert model.output_names[0] == "mbox_loc"
    assert (model.layers["conv"].activation, type(model.layers["norm"])) == ("leaky", jdl.nn.L2Normalize)
    for function in (jax.jit(model.__call__), predictor := jdl.for_inference(model)):
        for got, want in zip(function(X), forward(X), strict=True):
            assert_close(got, want)
    with pytest.raises(jdl.JdlError, match=r"does not say how to prepare pixels. Give --mean"):
        jdl.detect(predictor, PIXELS)


@pytest.mark.parametrize("bgr", [True, False])
def test_the_pixel_convention(tmp_path, bgr):
    model = jdl.load(*write(tmp_path), mean=(104, 117, 123), std=64, bgr=bgr, names=["cat", "dog"])
    found = jdl.detect(jdl.for_inference(model), PIXELS)
    x = (PIXELS - np.array([104, 117, 123])[:: -1 if bgr else 1]) / 64
    boxes, scores = decoded(x[..., ::-1] if bgr else x)
    box, label = np.unravel_index(scores.argmax(), scores.shape)
    assert_close([*found.xyxy[0], found.confidence[0]], [*boxes[box] * [20, 12, 20, 12], scores.max()], 1e-4)
    assert found.names[found.class_id[0]] == ["cat", "dog"][label - 1]


def test_export_is_the_converter(tmp_path):
    result = run("export", *write(tmp_path), tmp_path / "out.onnx", "--mean", "104,117,123", "--bgr")
    assert result.exit_code == 0, result.output
    for got, want in zip(runtime(tmp_path / "out.onnx", X[:1]), decoded(X[0]), strict=True):
        assert_close(got[0], want)
    spec = jdl.load(tmp_path / "out.onnx").detector_spec
    assert (spec.bgr, spec.background, spec.mean[0], spec.std) == (True, True, 104 / 255, 1 / 255)


def test_a_prototxt_alone(tmp_path):
    prototxt, _ = write(tmp_path)
    assert "Conv+BatchNorm+leaky conv" in run("summary", prototxt).output
    codes, scores, _ = jax.jit(jdl.load(prototxt).__call__)(normal(0, 1, 20, 12, 3))
    assert codes.std() > 0.1
    assert_close(scores.sum(), 48)


def test_slices_products_and_dense_layers(tmp_path):
    text = """layer { name: "in" type: "Input" top: "x" input_param { shape { dim: [10, 3, 12, 20] } } }
    layer { name: "cut" type: "Slice" bottom: "x" top: "margin" top: "rest" slice_param { axis: 2 slice_point: 1 } }
    layer { name: "hush" type: "Silence" bottom: "margin" }
    layer { name: "max" type: "Pooling" bottom: "rest" top: "max" pooling_param { kernel_size: 2 stride: 2 } }
    layer { name: "six" type: "ReLU6" bottom: "max" top: "max" }
    layer { name: "dense" type: "InnerProduct" bottom: "max" top: "gate" inner_product_param { num_output: 3 } }
    layer { name: "gated" type: "Scale" bottom: "max" bottom: "gate" top: "y" scale_param { axis: 0 } }"""
    kernel, bias = normal(1, 3, 180) / 50, normal(2, 3)
    [got] = jax.jit(jdl.load(*write(tmp_path, text, caffemodel({"dense": [kernel, bias]}))).__call__)(4 * X)
    rest = np.pad(4 * X[:, 1:], ((0, 0), (0, 1), (0, 0), (0, 0)), constant_values=-np.inf)
    pooled = rest.reshape(2, 6, 2, 10, 2, 3).max((2, 4)).clip(0, 6).transpose(0, 3, 1, 2)
    assert_close(got, pooled * (pooled.reshape(2, -1) @ kernel.T + bias)[..., None, None])


def computed(folder, layers, x):
    text = f'input: "x" input_dim: [1, 3, 12, 20] {layers}'
    return jax.jit(jdl.load(write(folder, text)[0]).__call__)(x)[0]


def test_priors_have_whole_sizes(tmp_path):
    layer = 'type: "PriorBox" bottom: ["x", "x"] top: "p" prior_box_param { min_size: 4.9 max_size: 9.9 }'
    priors = computed(tmp_path, f"layer {{ {layer} }}", X[:1])[0, 0, :8].reshape(2, 4)
    assert_close((priors[:, 2:] - priors[:, :2]) * np.float32([[20, 12]]), [[4, 4], [6, 6]])


@pytest.mark.parametrize(("height", "rows"), [(12, 5), (10, 4), (11, 4)])
def test_an_unpadded_pool_keeps_a_window_past_the_map(tmp_path, height, rows):
    layer = 'layer { type: "Pooling" bottom: "x" top: "p" pooling_param { kernel_size: 2 stride: 3 pool: MAX } }'
    x = X[:, :height]
    lowest = np.finfo(np.float32).min
    want = [
        [x[:, 3 * i : 3 * i + 2, 3 * j : 3 * j + 2].max((1, 2), initial=lowest) for j in range(7)] for i in range(rows)
    ]
    np.testing.assert_array_equal(computed(tmp_path, layer, x), np.transpose(want, (2, 3, 0, 1)))
    with pytest.raises(jdl.JdlError, match="0 / 0"):
        computed(tmp_path, layer.replace("MAX", "AVE"), x)


@pytest.mark.parametrize(
    ("state", "rule", "is_kept"),
    [
        ('stage: "deploy"', 'include { stage: "deploy" }', True),
        ('stage: "deploy"', 'include { stage: ["deploy", "other"] }', False),
        ('stage: "deploy"', 'include { not_stage: "deploy" }', False),
        ('stage: "deploy"', 'exclude { stage: "deploy" }', False),
        ("level: 2", "include { min_level: 1 }", True),
        ("level: 2", "include { max_level: 1 }", False),
        ("phase: TRAIN", "include { phase: TEST }", True),
    ],
)
def test_the_state_picks_layers(tmp_path, state, rule, is_kept):
    layers = f'layer {{ type: "TanH" bottom: "x" top: "y" }} layer {{ type: "ReLU" bottom: "y" top: "y" {rule} }}'
    assert (computed(tmp_path, f"state {{ {state} }} {layers}", X).min() == 0) == is_kept


def test_a_prototxt_that_skips_a_trained_layer(tmp_path):
    text = "\n".join(line for line in PROTOTXT.splitlines() if 'type: "Scale"' not in line)
    links = {"conv": ("data", "conv"), "bn": ("conv", "conv"), "scale": ("conv", "conv"), "norm": ("conv", "norm")}
    with pytest.raises(jdl.WeightsError, match="'norm' was trained behind 'scale', which the prototxt lacks"):
        jdl.load(*write(tmp_path, text, caffemodel(links=links)))
    with pytest.warns(jdl.JdlWarning, match="left out: 'scale'"):
        jdl.load(*write(tmp_path, text, caffemodel(links=links | {"scale": ("conv", "branch")})))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"Permute"', '"Shuffle" shuffle_param { group: 2 }', r"Shuffle \(layers 'loc_perm', 'conf_perm'\)"),
        ("min_size: 4", "fixed_size: 4", "net.prototxt, line 24: .* no field named .fixed_size"),
        ("pad: 1 stride: 2", "pad: 1,5 stride: 2", "net.prototxt, line 5: "),
        ('bottom: "sum"', 'bottom: "later"', "layer 'norm' .*its bottom 'later' is not the top of an earlier layer"),
        ("num_output: 8", "num_output: 12", r"layer 'loc' .*needs weights of \[12, 4, 1, 1\] .* has \[8, 4, 1, 1\]"),
        ("num_output: 4", "num_output: 4000000000", "over the limit of 536,870,912 values"),
        ("num_classes: 3", "num_classes: 21", "144 scores are not those of 21 classes"),
        ('type: "BatchNorm"', 'type: "BatchNorm" phase: TRAIN', "a batch norm with phase: TRAIN"),
        ("CENTER_SIZE", "CORNER", "a code_type other than CENTER_SIZE"),
        ("dim: 20", "dim: 200000", "over the limit of 65,536 a side"),
        ("layer {", "layers {", "upgrade_net_proto_text"),
    ],
)
def test_bad_prototxts(tmp_path, old, new, message):
    with pytest.raises(jdl.JdlError, match=message):
        jdl.load(*write(tmp_path, PROTOTXT.replace(old, new)))


def test_bad_weights_and_options(tmp_path):
    with pytest.raises(jdl.WeightsError, match=r"net.caffemodel: is not a whole caffemodel"):
        jdl.load(*write(tmp_path, weights=caffemodel()[:-9]))
    with pytest.raises(jdl.WeightsError, match=r"layer 'conf' .* has nothing for it"):
        jdl.load(*write(tmp_path, weights=caffemodel({name: BLOBS[name] for name in list(BLOBS)[:-1]})))
    with pytest.warns(jdl.JdlWarning, match="left out: 'extra'"):
        jdl.load(*write(tmp_path, weights=caffemodel(BLOBS | {"extra": [np.ones(2)]})))
    with pytest.raises(jdl.JdlError, match="Give --bgr or --rgb"):
        jdl.load(*write(tmp_path), mean=127)
    with pytest.raises(jdl.JdlError, match="make 24 priors, but its head predicts 48 boxes"):
        jdl.load(*write(tmp_path, PROTOTXT.replace("max_size: 9", "")), bgr=True)
    with pytest.raises(jdl.JdlError, match="std must be one positive number"):
        jdl.load(*write(tmp_path), std=0, bgr=True)
    assert "give the path of its prototxt first" in run("summary", tmp_path / "net.caffemodel").stderr


@pytest.mark.parametrize("path", sorted((DATA / "graphs").glob("*.safetensors")), ids=lambda path: path.stem)
def test_each_version_of_a_saved_graph_opens(path):
    """When the version changes, save this network again beside the old files."""
    model = jdl.load(path)
    assert (model.class_names, model.detector_spec.mean[0]) == (("background", "cat", "dog"), 104 / 255)
    for got, want in zip(jax.jit(model.__call__)(X), forward(X), strict=True):
        assert_close(got, want)


RAW_YOLO = """
input: "data" input_dim: 1 input_dim: 3 input_dim: 16 input_dim: 24
layer { name: "head" type: "Convolution" bottom: "data" top: "head"
        convolution_param { num_output: 7 kernel_size: 8 stride: 8 } }
layer { name: "up" type: "Upsample" bottom: "head" top: "up" upsample_param { scale: 2 } }
layer { name: "fine" type: "Convolution" bottom: "up" top: "fine" convolution_param { num_output: 7 kernel_size: 1 } }
"""


def test_upsample_and_raw_yolo_maps(tmp_path):
    (path := tmp_path / "yolo.prototxt").write_text(RAW_YOLO)
    assert "give --family darknet, and their --anchors" in jdl.load(path).model_info().why_no_detector
    model = jdl.load(path, family="darknet", anchors=[(5, 3)], size=(16, 32))
    x = np.random.default_rng(0).random((1, 16, 32, 3), np.float32)
    raw = model.layers["fine"](model.layers["head"](x).repeat(2, 1).repeat(2, 2))
    got = jax.jit(lambda x: model.detector_spec.decode(model(x), (16, 32)))(x)
    for ours, theirs in zip(got, jdl.ops.decode_yolo(raw, [(5, 3)], (16, 32)), strict=True):
        assert_close(ours, theirs, 1e-5)
