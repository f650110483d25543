"""Each bad ONNX file gets one error that names the file and the cause."""

import sys

import numpy as np
import onnx
import pytest

import jdl
from tests.formats.onnx_files import Builder


def refuses(path, message):
    with pytest.raises(jdl.JdlError, match=message) as caught:
        jdl.load(path)
    assert str(caught.value).startswith(str(path))


@pytest.fixture
def proto():
    b = Builder()
    return b.model(b.Relu(b.conv("images", 3, 4)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data[: len(data) // 2], "is not a whole ONNX file"),
        (lambda data: b"", "lacks nodes, outputs or an opset"),
        (lambda data: b"<!DOCTYPE html>", "a web page"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
    ],
)
def test_not_a_model(tmp_path, proto, change, message):
    (tmp_path / "m.onnx").write_bytes(change(proto.SerializeToString()))
    refuses(tmp_path / "m.onnx", message)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (
            lambda b: b.Resize(b.LSTM(b.Det(b.Det("images"))), mode="cubic"),
            r": use an export of .* support: Det \(2\), LSTM \(1\), Resize with mode=cubic \(1\)$",
        ),
        (lambda b: b.Relu("images", leak=0.5), r"Relu with leak \(1\)"),
        (lambda b: b.Relu(b.Add("images", "Relu_1_output_0")), "has a cycle, through the nodes '"),
        (lambda b: b.Add("images", "ghost"), "node 'Add_0' .* reads 'ghost', which nothing makes"),
        (lambda b: b.Add("images", b.ConstantOfShape([2**20, 2**20])), "over the limit of 67,108,864 values"),
        (lambda b: b.Add("images", b.Add(np.zeros((2**14, 1)), np.zeros(2**14))), "over the limit of 67,108,864"),
        (lambda b: b.Tile("images", [1, 1, 2**20, 2**20]), "over the limit of 2,147,483,647 values"),
        (lambda b: b.conv("images", 5, 4), r"node 'Conv_0' \(Conv\)"),
        (lambda b: b.Conv("images", np.full((1, 3, 1, 1), np.nan)), "holds NaN or infinity"),
        (lambda b: b.Gather("images", [3], axis=1), "node 'Gather_0'.* out of"),
        (lambda b: b.Reshape("images", b.Cast("images", to=7)), "its shape must be constant"),
        (lambda b: b.Resize("images", "", "", [2, 3, 64, 128]), "resizing the batch"),
        (lambda b: b.Add(b.Cast("images", to=7), 2**40), "'Add_1'.* over 32 bits"),
        (lambda b: b.Max(b.Cast("images", to=7), 2**40), "'Max_1'.* over 32 bits"),
        (lambda b: b.Mul(b.Mul(b.ArgMax("images"), 2**16), 2**16), "'Mul_2'.* over 32 bits"),
        (lambda b: b.Gather([0, 1, 2**40], b.ArgMax("images", axis=1)), "'Gather_1'.* over 32 bits"),
        (lambda b: b.Mul(b.Shape("images"), 2**40), "its output .* over 32 bits"),
    ],
)
def test_bad_graphs(tmp_path, build, message):
    b = Builder()
    onnx.save(b.model(build(b)), tmp_path / "m.onnx")
    refuses(tmp_path / "m.onnx", message)


@pytest.mark.parametrize(
    ("shape", "message"), [((1, 3, 2**17, 8), "over the limit of 65,536 a side"), ((1, 80), "not a model of images")]
)
def test_bad_inputs(tmp_path, shape, message):
    b = Builder(shape)
    refuses(b.save(tmp_path / "m.onnx", b.Relu("images")), message)


@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("../outside.bin", "outside the model's folder"),
        ("{}/outside.bin", "outside the model's folder"),
        ("link.bin", "outside the model's folder"),
        ("absent.bin", "is not a file beside the model"),
        ("short.bin", "is cut short"),
    ],
)
def test_external_data(tmp_path, proto, location, message):
    (folder := tmp_path / "model").mkdir()
    (tmp_path / "outside.bin").write_bytes(bytes(48))
    (folder / "link.bin").symlink_to(tmp_path / "outside.bin")
    (folder / "short.bin").write_bytes(bytes(47))
    tensor = proto.graph.initializer[0]
    onnx.external_data_helper.set_external_data(tensor, location.format(tmp_path), 0, 48)
    tensor.ClearField("raw_data")
    (folder / "m.onnx").write_bytes(proto.SerializeToString())
    refuses(folder / "m.onnx", message)


def test_a_tensor_that_claims_too_much(tmp_path, proto):
    proto.graph.initializer[0].dims[0] = 2**40
    onnx.save(proto, tmp_path / "m.onnx")
    refuses(tmp_path / "m.onnx", "over the limit of 536,870,912 values")


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(jdl.JdlError, match="needs onnx, which comes with jdl's 'export' extra"):
        jdl.load("model.onnx")
