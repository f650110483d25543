"""A quantised model saves, loads, summarises, compares and trains as any model does."""

import dataclasses

import jax
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

import jdl
from tests.quantization.networks import IMAGES, Mine, scenes, small_demo, small_mine
from tests.support import DATA, assert_close, write_cfg

X = np.asarray(jdl.preprocess(scenes([30])[0], (32, 48, 3)))[None]


def outputs(model, x):
    return np.asarray(jax.tree.leaves(nnx.jit(lambda model: model(x))(model))[0])


def test_it_loads_with_the_same_bits_from_kernels_of_bytes(tmp_path):
    jdl.save(small_demo(), small := tmp_path / "small.safetensors")
    in_bytes = {name for name, array in safetensors.numpy.load_file(small).items() if array.dtype == np.int8}
    assert in_bytes and in_bytes == {f"model.{name}" for name in small_demo().roundings}
    loaded = jdl.load(small)
    assert loaded.class_names == ("circle", "square", "triangle") and loaded.detector_spec.input_shape == (192, 256, 3)
    np.testing.assert_array_equal(outputs(loaded, X), outputs(small_demo(), X))
    jdl.save(loaded, tmp_path / "again.safetensors")
    assert (tmp_path / "again.safetensors").read_bytes() == small.read_bytes()


def test_a_module_of_ones_own_is_restored(tmp_path):
    jdl.save(small_mine(), path := tmp_path / "mine.safetensors")
    with pytest.raises(jdl.WeightsError, match=r"restore jdl\.Quantized\(model\)"):
        jdl.training.restore(Mine(), path)
    jdl.training.restore(restored := jdl.Quantized(Mine(seed=1)), path)
    np.testing.assert_array_equal(outputs(restored, IMAGES), outputs(small_mine(), IMAGES))
    jdl.save(Mine(), path)
    with pytest.raises(jdl.WeightsError, match="holds no quantised model"):
        jdl.training.restore(restored, path)


def test_a_file_of_format_4_opens():
    folder = DATA / "quantized" / "4"
    jdl.training.restore(model := jdl.Quantized(nnx.Conv(4, 4, (1, 2), rngs=nnx.Rngs(0))), folder / "conv.safetensors")
    arrays = np.load(folder / "conv.npz")
    assert_close(model(arrays["x"]), arrays["y"])


def test_a_kernel_without_its_scales_is_refused(tmp_path):
    jdl.save(small_mine(), path := tmp_path / "mine.safetensors")
    with safetensors.safe_open(path, "np") as file:
        metadata = file.metadata()
    arrays = safetensors.numpy.load_file(path)
    del arrays["model.first.kernel:0"]
    safetensors.numpy.save_file(arrays, path, metadata)
    with pytest.raises(jdl.WeightsError, match=r"the scales of model\.first\.kernel"):
        jdl.training.restore(jdl.Quantized(Mine()), path)


def test_its_layers_are_the_originals_and_give_its_own_values(tmp_path):
    got, want = (jdl.summarize(model, (10, 14, 3)) for model in (small_mine(), Mine()))
    assert [layer.type for layer in got.layers] == ["Conv", "Conv int8", "BatchNorm", "ConvBlock int8", "Mine"]
    assert [layer._replace(type="") for layer in got.layers] == [layer._replace(type="") for layer in want.layers]
    jdl.save_dump(small_mine(), IMAGES[:1], dump := tmp_path / "dump.npz")
    assert_close(np.load(dump)["output"], outputs(small_mine(), IMAGES[:1]))
    assert all(layer.matches for layer in jdl.compare(small_mine(), dump).layers)
    assert [layer.matches for layer in jdl.compare(Mine(), dump, tolerance=1e-4).layers[:2]] == [True, False]


@pytest.mark.exhaustive
@pytest.mark.parametrize("bfloat16", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_train_fine_tunes_it_for_other_classes_and_it_stays_rounded(tmp_path, bfloat16):
    layers = "[conv]\nfilters=32\nsize=3\npad=1\nbatch_normalize=1\n[conv]\nfilters=32\nactivation=linear\n"
    small = jdl.quantize(jdl.darknet.load(write_cfg(tmp_path, f"{layers}[yolo]\nclasses=27", 10, 14)), IMAGES, log=None)
    data = jdl.data.Dataset([jdl.data.Example(image, [[0.2, 0.2, 0.6, 0.7]], [1]) for image in IMAGES], ["cat", "dog"])
    options = {"steps": 2, "batch_size": 2, "freeze": "layers.0", "bfloat16": bfloat16, "devices": 1, "log": None}
    jdl.train(small, data, tmp_path / "run", validation=dataclasses.replace(data), **options)
    assert isinstance(jdl.load(tmp_path / "run"), jdl.Quantized)
    tuned = jdl.load(tmp_path / "run" / "last.safetensors")
    assert tuned.class_names == ("cat", "dog") and set(tuned.roundings) == set(small.roundings)
    np.testing.assert_array_equal(tuned.model.layers[0].kernel[...], small.model.layers[0].kernel[...])
    assert tuned.model.layers[1].kernel[..., 5:].any()  # the new classes' filters began as zeros
    before, after = (model.roundings["layers.0.kernel"].output_range[...] for model in (small, tuned))
    assert not np.array_equal(before, after)  # The export's ranges follow the training images.
