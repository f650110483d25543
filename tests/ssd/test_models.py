import json
import zipfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

import jdl
from jdl import nn, ssd
from tests.support import DATA, REFERENCE, assert_close, needs_reference


def state_dict(variant, seeded=True):
    tensors = {}
    for index, key in enumerate(json.loads((DATA / f"ssd/ssd300_{variant}.json").read_text())["keys"]):
        name, shape = key["name"], key["shape"]
        n = np.random.RandomState(index).standard_normal(shape) if seeded else np.zeros(shape)
        values = n * np.sqrt(2 / np.prod(shape[1:])) if n.ndim == 4 else 0.1 * n if "bias" in name else 20 + 2 * n
        tensors[name] = values.astype(np.float32)
    return tensors


@pytest.mark.exhaustive
@pytest.mark.parametrize(("variant", "suffix"), [("amdegroot", "npz"), ("torchvision", "safetensors")])
def test_seeded_ssd300(tmp_path, variant, suffix):
    path, tensors = tmp_path / f"ssd.{suffix}", state_dict(variant)
    np.savez(path, **tensors) if suffix == "npz" else safetensors.numpy.save_file(tensors, path)
    model, want = jdl.load(path), np.load(DATA / f"ssd/ssd300_{variant}.npz")
    x = np.random.RandomState(1000).standard_normal((1, 300, 300, 3)).astype(np.float32)
    assert model.variant == variant
    maps = nnx.jit(ssd.SSD300.features)(model, x)
    for index, got in enumerate(maps):
        np.testing.assert_allclose(got[..., :8], want[f"source{index}_first8"], 0, 3e-4)
    predictor = jdl.for_inference(model)
    for codes, logits in (model.head(maps), predictor(x)):
        np.testing.assert_allclose(codes[0, want["index"]], want["loc"], 0, 3e-4)
        np.testing.assert_allclose(logits[0, want["index"]], want["conf"], 0, 3e-4)

    # The image that preprocessing turns into x.
    image = (x[0] + np.float32([123, 117, 104])) / 255
    found, scores = jdl.detect(predictor, image, score_threshold=0.9), np.array(jax.nn.softmax(logits[0]))[:, 1:]
    assert_close(found.confidence[0], scores.max(), 1e-3)
    assert scores[:, found.class_id[0] - 1].max() > scores.max() - 1e-3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"vgg.2.bias": None}, r"lacks tensors \(1\) for the model's .*bias; the first belongs in vgg.2$"),
        ({"extra": np.zeros(1)}, "has unknown tensors"),
        ({"vgg.0.weight": np.zeros((3, 3, 3, 64))}, r"vgg.0.weight has shape .* must have \(64, 3, 3, 3\)"),
        ({"vgg.0.bias": np.full(64, np.nan)}, "vgg.0.bias must hold finite floats"),
        ({"vgg.0.bias": np.array([print])}, "not a whole .npz"),
    ],
)
def test_a_state_dict_must_fit_exactly(tmp_path, change, message):
    tensors = state_dict("amdegroot", seeded=False) | change
    np.savez(tmp_path / "ssd.npz", **{name: value for name, value in tensors.items() if value is not None})
    with pytest.raises(jdl.WeightsError, match=message):
        jdl.load(tmp_path / "ssd.npz")


def test_a_pickle_is_never_opened(tmp_path):
    with zipfile.ZipFile(tmp_path / "ssd.pth", "w") as archive:
        archive.writestr("archive/data.pkl", b"")
    with pytest.raises(jdl.WeightsError, match="never opens"):
        jdl.load(tmp_path / "ssd.pth")


class FaceDetector(nnx.Module):
    """Ultra-Light-Fast-Generic-Face-Detector-1MB, as a user would port it."""

    def __init__(self, stages, weights):
        def block(row):
            options = {"strides": row["stride"], "padding": row["pad"], "feature_group_count": row["groups"]}
            options |= {"batch_norm": bool(row.get("bn")), "activation": "relu" if row["relu"] else "linear"}
            kernel = jnp.asarray(weights[row["conv"] + ".weight"].transpose(2, 3, 1, 0))
            layer = nn.ConvBlock(
                row["cin"], row["cout"], row["size"], **options, kernel_init=lambda *_: kernel, rngs=rngs
            )
            if layer.norm is None:
                layer.bias[...] = weights[row["conv"] + ".bias"]
            else:
                for ours, theirs in {
                    "scale": "weight",
                    "bias": "bias",
                    "mean": "running_mean",
                    "var": "running_var",
                }.items():
                    getattr(layer.norm, ours)[...] = weights[f"{row['bn']}.{theirs}"]
            return layer

        rngs = nnx.Rngs(0)
        self.trunk, self.loc, self.conf = (
            nnx.List([nnx.Sequential(*map(block, stage[part])) for stage in stages])
            for part in ("trunk", "loc", "conf")
        )

    def __call__(self, x):
        maps = [x := stage(x) for stage in self.trunk]
        return tuple(
            jnp.concatenate([layer(y).reshape(len(x), -1, size) for layer, y in zip(layers, maps, strict=True)], 1)
            for layers, size in ((self.loc, 4), (self.conf, 2))
        )


@needs_reference
def test_a_trained_face_detector_built_from_blocks_finds_its_13_faces():
    folder = REFERENCE / "ssd" / "face_slim320"
    stages, want = json.loads((folder / "architecture.json").read_text())["stages"], np.load(folder / "expected.npz")
    maps = [ssd.PriorMap(stage["map_hw"], stage["prior_sizes"]) for stage in stages]
    priors = ssd.prior_boxes((240, 320), maps, clip="centres_and_sizes")
    assert_close(jdl.ops.convert_boxes(priors, "xyxy", "cxcywh"), want["priors_cxcywh"], 1e-6)
    spec = ssd.detector_spec((240, 320, 3), priors, mean=127 / 255, std=128 / 255)
    predictor = jdl.for_inference(FaceDetector(stages, np.load(folder / "weights.npz")), detector_spec=spec)

    x = (want["image"][None].astype(np.float32) - 127) / 128
    codes, logits = predictor(x)
    assert_close(codes, want["loc"], 1e-4)
    assert_close(logits, want["logits"], 1e-4)
    assert jax.jit(predictor).lower(x).as_text().count("@jdl_program") == (predictor.implementation == "native")
    found = jdl.detect(predictor, want["image"], score_threshold=0.7, iou_threshold=0.3)
    assert_close(np.c_[found.xyxy / [320, 240, 320, 240], found.confidence], want["detections"], 1e-4)
