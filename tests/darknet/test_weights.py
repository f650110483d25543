import struct

import jax.numpy as jnp
import numpy as np
import pytest

import jdl
from tests.support import DATA, FAULTS, assert_close, normal, write_cfg, write_weights

CASE = DATA / "layers" / "conv-bn"
GOOD = (CASE / "net.weights").read_bytes()


def with_value(index, value):
    return GOOD[: 20 + 4 * index] + struct.pack("<f", value) + GOOD[24 + 4 * index :]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (
            GOOD[:-1],
            rf"too short: .* needs {len(GOOD):,} bytes, and the file has {len(GOOD) - 1:,}; .*kernel of layer 1",
        ),
        (GOOD[:24], "ends in the bias of layer 0"),
        (GOOD[:7], "truncated: found 7 bytes"),
        (b"", "truncated: found 0 bytes"),
        (GOOD + b"\0", "1 bytes too long"),
        (b"<!doctype html>" + b" " * 99, "a web page"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "git lfs pull"),
        ((CASE / "net.cfg").read_bytes(), "it is text. The cfg comes first"),
        (b"PK\x03\x04" + GOOD[4:], "zip archive"),
        (with_value(30, np.nan), "NaN or infinity in the kernel of layer 0"),
        (with_value(19, -1), "negative value in the variance of layer 0"),
    ],
    ids=range(11),
)
def test_a_file_that_does_not_fit_to_the_byte_is_refused(tmp_path, data, message):
    (tmp_path / "bad.weights").write_bytes(data)
    with pytest.raises(jdl.WeightsError, match="bad.weights: .*" + message):
        jdl.darknet.load(CASE / "net.cfg", tmp_path / "bad.weights")


def test_an_old_header_stores_connected_matrices_transposed(tmp_path):
    x, bias, matrix = normal(0, 1, 6, 10, 3), normal(1, 4), normal(2, 180, 4)
    weights = write_weights(tmp_path, bias, matrix, header=struct.pack("<iiiq", 1001, 0, 0, 7))
    model = jdl.darknet.load(write_cfg(tmp_path, "[connected]\noutput=4\nactivation=linear"), weights)
    assert_close(model(x)[0].ravel(), x.transpose(0, 3, 1, 2).ravel() @ matrix + bias)
    jdl.darknet.save_weights(model, tmp_path / "again.weights")
    assert (tmp_path / "again.weights").read_bytes() == weights.read_bytes()


def test_a_failed_save_leaves_the_old_file_and_nothing_else(tmp_path):
    model, path = jdl.darknet.load(CASE / "net.cfg", CASE / "net.weights"), tmp_path / "net.weights"
    path.write_bytes(b"old")
    model.layers[1].kernel[...] *= jnp.nan
    with pytest.raises(jdl.WeightsError, match="not written: NaN"):
        jdl.darknet.save_weights(model, path)
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"old"]


def test_fresh_weights_follow_darknets_rule_and_can_be_saved(tmp_path):
    cfg = write_cfg(tmp_path, "[conv]\nfilters=200\nsize=3\nbatch_normalize=1\n[conv]\nfilters=200\nsize=1")
    model = jdl.darknet.load(cfg)
    assert abs(model.layers[0].kernel[...]).max() == pytest.approx((2 / 27) ** 0.5, 0.01)
    jdl.darknet.save_weights(model, tmp_path / "net.weights")
    x = normal(0, 1, 6, 10, 3)
    np.testing.assert_array_equal(jdl.darknet.load(cfg, tmp_path / "net.weights")(x), model(x))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_names_in_any_encoding(tmp_path, encoding):
    (tmp_path / "x.names").write_bytes("caf\xe9 \r\nhot dog\r\n\r\n".encode(encoding))
    assert jdl.darknet.read_names(tmp_path / "x.names", 2) == ["caf\xe9", "hot dog"]


def test_blank_names_are_told_apart_by_the_number_of_classes(tmp_path):
    path = tmp_path / "x.names"
    path.write_text("a\n\nb\n")
    with pytest.warns(jdl.JdlWarning, match="line 2: blank"):
        assert [jdl.darknet.read_names(path, n) for n in (2, 3)] == [["a", "b"], ["a", "1", "b"]]
    with pytest.raises(jdl.DataError, match="has 2 names, but the model has 80 classes"):
        jdl.darknet.read_names(path, 80)
    with pytest.raises(jdl.DataError, match="line 2: is blank, so the numbers"):
        jdl.darknet.read_names(path)


@pytest.mark.parametrize(
    "text", ['"a",\n"b c",\n"#",', "a;\nb c;\n#;", "a\r\r\nb\xa0c\r\r\n#\r\r\n", "\ufeffa\n\ufeffb c\n#"]
)
def test_names_as_people_paste_them(text, tmp_path):
    (tmp_path / "x.names").write_bytes(text.encode())
    assert jdl.darknet.read_names(tmp_path / "x.names") == ["a", "b c", "#"]


@pytest.mark.parametrize("text", ["# my classes\na\nb", "```\na\nb\n```", "sep=,\na\nb", '"a\nb"', "0,a\n1,b", "a,b"])
def test_other_lines_and_columns_are_not_taken_for_names(text, tmp_path):
    (tmp_path / "x.names").write_text(text)
    with pytest.raises(jdl.DataError, match=r"line 1: (.* would count as a class|has several columns)"):
        jdl.darknet.read_names(tmp_path / "x.names")


@pytest.mark.parametrize("encoding", ["gbk", "cp1251", "cp1252"])
def test_names_in_a_legacy_code_page_are_refused(tmp_path, encoding):
    word = "caf\xe9" if encoding == "cp1252" else "\u043a\u043e\u0442"
    (tmp_path / "x.names").write_bytes(f"cat\n{word}\n".encode(encoding))
    with pytest.raises(jdl.DataError, match=r"x.names, line 2: the class name .* save the file as UTF-8"):
        jdl.darknet.read_names(tmp_path / "x.names")


X = normal(0, 1, 6, 10, 3)


def ones_through(variance, dialect="alexeyab"):
    """What the faults' one layer gives: its weights are 0.1, and only its second variance is not 1."""
    variances = np.array([1, variance])
    z = 0.1 * X.sum(3, keepdims=True) / (np.sqrt(variances + 1e-5) if dialect == "alexeyab" else variances**0.5 + 1e-6)
    return np.maximum(z, 0.1 * z)


@pytest.mark.parametrize(("name", "variance"), [("a.weights", -7e-44), ("b.weights", -5e-6)])
def test_a_tiny_negative_variance_loads_where_the_formula_is_finite(name, variance, tmp_path):
    cfg, weights = (FAULTS / "tiny-negative-variance" / each for each in ("net.cfg", name))
    model = jdl.darknet.load(cfg, weights)
    assert_close(model(X)[0], ones_through(variance))
    assert_close(jdl.for_inference(model)(X)[0], ones_through(variance))
    jdl.darknet.save_weights(model, tmp_path / name)
    assert (tmp_path / name).read_bytes() == weights.read_bytes()
    with pytest.raises(jdl.WeightsError, match="only --dialect alexeyab can take"):
        jdl.darknet.load(cfg, weights, dialect="pjreddie")


def test_unusual_headers(tmp_path):
    cfg, early, wide = (FAULTS / "weights-header" / name for name in ("net.cfg", "a.weights", "b.weights"))
    with pytest.raises(jdl.WeightsError, match=r"a\.weights: .*early Darknet.*--dialect pjreddie"):
        jdl.darknet.load(cfg, early)
    assert_close(jdl.darknet.load(cfg, early, dialect="pjreddie")(X)[0], ones_through(1, "pjreddie"))
    with pytest.warns(jdl.JdlWarning, match=r"b\.weights: its counter of images seen is read as 8 bytes"):
        assert_close(jdl.darknet.load(cfg, wide)(X)[0], ones_through(1))
    (tmp_path / "c.weights").write_bytes(struct.pack("<iiii", 0, 2, 0, 100) + early.read_bytes()[16:])
    with pytest.raises(jdl.WeightsError, match="would fit if the header's counter of images seen had 4 bytes"):
        jdl.darknet.load(cfg, tmp_path / "c.weights")
