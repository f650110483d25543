"""ResNet against timm's, and the patterns that map its names."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest
from flax import nnx

import jdl
from jdl import nn
from tests.support import DATA, ROOT, assert_close

FOLDER = DATA / "resnet"


def abstract(depth=18, width=3, **options):
    return nnx.eval_shape(lambda: nn.ResNet(depth, width=width, rngs=nnx.Rngs(0), **options))


@pytest.mark.parametrize(("depth", "width"), [(18, 3), pytest.param(50, 2, marks=pytest.mark.exhaustive)])
def test_a_state_dict_gives_pytorchs_maps(depth, width):
    model = abstract(depth, width, strides=(4, 8, 16, 32))
    jdl.load_state_dict(model, FOLDER / f"resnet{depth}.npz")
    x, *want = np.load(FOLDER / f"expected{depth}.npz").values()
    assert model.out_features == tuple(each.shape[3] for each in want)
    for got, wanted in zip(jdl.for_inference(model)(x), want, strict=True):
        assert_close(got, wanted, 1e-4)


def test_frozen_norms_take_the_same_tensors_after_any_prefix():
    model = abstract(strides=(16,), norm=nn.FrozenBatchNorm)
    jdl.load_state_dict(model, {f"module.body.{k}": v for k, v in np.load(FOLDER / "resnet18.npz").items()})
    x, _, _, want, _ = np.load(FOLDER / "expected18.npz").values()
    model.train()
    assert_close(nnx.jit(lambda model: model(x))(model)[0], want, 1e-4)


def test_another_depth_is_refused():
    with pytest.raises(jdl.WeightsError, match=r"lacks tensors \(80\) for the model's layer1.2.conv1.kernel"):
        jdl.load_state_dict(abstract(34), FOLDER / "resnet18.npz")


@pytest.mark.parametrize("options", [{"depth": 20}, {"strides": (16, 8)}, {"strides": (8, 64)}, {"strides": 8}])
def test_a_mistake_is_explained(options):
    with pytest.raises(jdl.JdlError, match=f"ResNet: {next(iter(options))} must"):
        abstract(**options)


def test_patterns_fill_their_stars_in_turn_and_yield_to_exact_names():
    model = nnx.Sequential(*(nnx.Sequential(nn.L2Normalize(1), nn.L2Normalize(1)) for _ in range(2)))
    tensors = {f"stage{i}.norm_{j}.weight": np.float32([10 * i + j]) for i in range(2) for j in range(3)}
    names = {"stage*.norm_2": None, "stage*.norm_*": "layers.*.layers.*"}
    jdl.load_state_dict(model, tensors, names | {"stage1.norm_1": None, "stage1.norm_2": "layers.1.layers.1"})
    assert [each.scale[...].item() for stage in model.layers for each in stage.layers] == [0, 1, 10, 12]
    with pytest.raises(jdl.JdlError, match=r"'layers.\*' must have as many \* as 'stage\*.norm_\*'"):
        jdl.load_state_dict(model, tensors, {"stage*.norm_*": "layers.*"})
    with pytest.raises(jdl.WeightsError, match=r"in names, nothing starts with \*_3$"):
        jdl.load_state_dict(model, tensors, names | {"*_3": None})


@pytest.mark.exhaustive
def test_the_manuals_detector_trains_reloads_in_a_new_process_and_exports(tmp_path):
    """It gets the narrow weights. Its processes have one device, which lets them use the CPU kernels."""
    example = re.search(r"```py\n(.*?)```", (ROOT / "docs" / "networks.md").read_text("utf-8"), re.S)[1]
    example = example.replace("ResNet(18,", "ResNet(18, width=3,").replace("steps=300", "steps=100, validations=1")
    example = example.replace('"model.safetensors"', repr(str(FOLDER / "resnet18.npz")))
    jdl.demo.write_scenes(tmp_path / "scenes", 40)

    def scores(program, *models):
        start = "import jdl\nfrom flax import nnx\nfrom jdl import nn\n"
        end = "".join(f"\nprint(jdl.evaluate({each}, jdl.data.load('scenes', split='val')).map50)" for each in models)
        environment = os.environ | {"PYTHONPATH": str(ROOT), "XLA_FLAGS": ""}
        output = subprocess.check_output([sys.executable, "-c", start + program + end], cwd=tmp_path, env=environment)
        return list(map(float, output.split()))

    (trained,) = scores(example, "result.model")
    restore = 'jdl.training.restore(model, "resnet-run/best.safetensors")'
    restored, exported = scores(
        example.partition("jdl.load_state_dict")[0] + restore, "model", "jdl.load('resnet.onnx')"
    )
    assert restored == trained > 0.02
    assert exported == pytest.approx(trained, abs=1e-3)
