"""Cfgs as people save them, and what jdl says about bad ones."""

import warnings

import numpy as np
import pytest

import jdl
from jdl.darknet._config import read_config
from tests.support import DATA, SMALL_CFG, write_cfg

TEXT = SMALL_CFG.read_text()


def sections(path):
    config = read_config(path, "alexeyab")
    return config.net, [(layer.section, layer.sources) for layer in config.layers]


@pytest.mark.parametrize(
    "data",
    [
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.encode("utf-16-le"),
        TEXT.encode("utf-16-be"),
        TEXT.encode("utf-32"),
        ("// note\n" + TEXT.replace("filters=32", "filters=32 // was 16")).encode(),
        TEXT.replace("=", "\t =\xa0").encode(),
        TEXT.replace("filters=32", "filters=32 # was 16, once").encode(),
        TEXT.replace("56,56", "56,56,").replace("size=3", "size=3,").encode(),
        TEXT.replace("pad=1", "pad=1\npad=1").rstrip().encode(),
    ],
)
def test_other_ways_of_saving_read_the_same_in_silence(tmp_path, data):
    path = tmp_path / "r\xe9seau \u7f51.cfg"
    path.write_bytes(data)
    assert sections(path) == sections(SMALL_CFG)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[reorg3d]", "[Reorg3D]", r"Darknet would not know \[Reorg3D\]"),
        ("[reorg3d]", "[reorg3d] # note", "comment after it"),
        ("groups=4", "Groups=4", "Darknet would ignore 'Groups'"),
        ("=mish", "=Mish", "Darknet would not know 'Mish'"),
        ("groups=4", "groups=4\ngroups=2", "4 from line"),
        ("filters=32", "filters=3 2", "a space between digits is deleted"),
        ("groups=4", "groups=4.5", "is read as 4"),
        ("groups=4", "groups=4\ncolour=red", "no key 'colour'; it is ignored"),
        ("groups=4", "groups=4\nstride=", "has no value"),
        ("from=-2", "from=-2,", "Darknet would add a 0"),
        ("from=-2", "from=-2 # one, two", "Darknet would add a 0"),
    ],
)
def test_where_darknet_would_differ_from_what_was_meant_jdl_says_so(tmp_path, old, new, message):
    (tmp_path / "net.cfg").write_text(TEXT.replace(old, new))
    with pytest.warns(jdl.JdlWarning, match=r"net.cfg, line \d+: .*" + message):
        assert sections(tmp_path / "net.cfg") == sections(SMALL_CFG)


def test_a_comment_after_an_activation_makes_it_relu_as_in_darknet_with_a_warning():
    with warnings.catch_warnings(record=True, action="always") as caught:
        _, layers = sections(DATA / "layers/cfg-syntax/net.cfg")
    assert layers[4][0].activation == "relu"
    assert "line 27: Darknet takes the comment" in str(caught[-1].message)


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ("[convolutionl]", "line 5: unknown section .*did you mean 'convolutional'"),
        ("[lstm]", r"line 5: jdl does not support \[lstm\]"),
        ("[conv]\nactivation=leeky", "line 6: unknown activation 'leeky'; did you mean 'leaky'"),
        ("[conv]\nfiltres=4", "line 6: .*did you mean 'filters'"),
        ("[conv]\nbatch_normalise=1", "line 6: .*did you mean 'batch_normalize'"),
        ("[conv]\nbinary=1", "line 6: binary changes what"),
        ("[conv]\ndontload=1", "line 6: dontload changes what"),
        ("[conv]\nxnor=1", "line 5: layer 0 .*xnor"),
        ("[softmax]\ntree=9k.tree", "line 5: layer 0 .*tree"),
        ("[contrastive]", r"line 5: layer 0 \[contrastive\]"),
        ("[conv]\nfilters=many", "line 6: filters must be a number, not 'many'"),
        ("[conv]\nfilters=1e2", "line 6: filters must be a plain whole number"),
        ("[conv]\nstride=0", "line 6: stride must be at least 1"),
        ("[conv]\nfilters=99999999999", "line 6: .*too large"),
        ("[conv]\nfilters=1000000000", "line 5: .*over the limit"),
        ("[max]\nsize=2000", "line 6: size=2000 is over the limit"),
        ("[upsample]\nstride=2000", "line 5: .*12000x20000x3 is over the limit"),
        ("[empty]\n[route]\nlayers=0" + ",0" * 256, "line 7: 257 sources are over the limit"),
        ("[empty]\n" + "scale=1\n" * 70000, "more than 65536 keys"),
        ("[conv]\nfilters=7\n[yolo]\nclasses=2\nanchors=1,08, 1,19", "line 7: .*anchors has 4 numbers"),
        ("[conv]\nfilters=4\ngroups=2", "line 5: .*groups=2 must divide"),
        ("[conv]\nsize=7", "line 5: .*does not fit"),
        ("[conv]\nsize 3", "line 6: expected .*found 'size 3'"),
        ("[upsample]\nscale=0,5", "line 6: .*write 0.5"),
        ("[upsample]\nstride=99999", "line 5: .*holds over"),
        ("[conv]\n[route]", r"line 6: \[route\] needs layers="),
        ("[conv]\n[route]\nlayers=-1,1", "line 7: .*1 is out of range: this is layer 1"),
        ("[conv]\n[route]\nlayers=-2", "line 7: .*-2 is out of range"),
        ("[conv]\n[max]\nstride=2\n[route]\nlayers=0,1", "line 8: layer 2 .*6x10 and 3x5"),
        ("[conv]\n[max]\nstride=2\n[shortcut]\nfrom=0", "line 8: .*--dialect pjreddie"),
        ("[conv]\n[shortcut]\nfrom=0\nalpha=2", "line 8: .*--dialect pjreddie"),
        ("[conv]\nfilters=255\n[yolo]\nclasses=2\nnum=3", "line 7: .*needs filters=21"),
        ("[conv]\nfilters=7\n[yolo]\nclasses=2\nmask=1", "line 7: .*mask must name anchors from 0 to 0"),
        ("[conv]\nfilters=7\n[yolo]\nclasses=2\nanchors=1,2,3", "line 7: .*anchors has 3 numbers"),
        ("[net]", r"line 5: \[net\] may only be the first"),
        ("", "line 1: no layers"),
        ("[empty]\n" * 5000, "more than 4096 sections"),
    ],
    ids=lambda value: value[:30],
)
def test_errors_name_the_file_the_line_and_the_cause(tmp_path, layers, message):
    with pytest.raises(jdl.CfgError, match="net.cfg.*" + message):
        jdl.darknet.load(write_cfg(tmp_path, layers))


def test_a_key_of_the_other_fork_is_not_skipped(tmp_path):
    with pytest.raises(jdl.CfgError, match=r"line 6: .*--dialect alexeyab"):
        jdl.darknet.load(write_cfg(tmp_path, "[conv]\ndilation=2"), dialect="pjreddie")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "holds no sections"),
        (b"[conv]\n", r"first section must be \[net\]"),
        (b"[net]\nwidth=4\nchannels=3\n[conv]", r"needs height="),
        (b"[net]\nheight=9999\nwidth=9999\nchannels=1\n[avg]", "line 1: the input of 9999x9999x1 is over the limit"),
        (b"\n<!DOCTYPE html><html>", "a web page"),
        (
            (DATA / "layers/conv-bn/net.weights").read_bytes(),
            "binary data, not a cfg; are the files in the right order",
        ),
        (b"#" * (5 << 20), "too large"),
        (None, "cannot be read: No such file"),
    ],
    ids=range(8),
)
def test_files_that_are_no_cfg(tmp_path, data, message):
    if data is not None:
        (tmp_path / "net.cfg").write_bytes(data)
    with pytest.raises(jdl.CfgError, match="net.cfg.*" + message):
        jdl.darknet.load(tmp_path / "net.cfg")


def test_an_activation_of_the_other_fork_is_reported(tmp_path):
    with pytest.warns(jdl.JdlWarning, match="line 6: pjreddie's Darknet would run relu for mish"):
        read_config(write_cfg(tmp_path, "[conv]\nactivation=mish"), "pjreddie")


@pytest.mark.parametrize(
    ("keys", "message", "anchors"),
    [
        ("num=1\nmask=1\nanchors=1,2, 3,4", "jdl takes num=2", [3, 4]),
        ("num=2\nmask=1\nanchors=1,2 3,4", "0.5 fills its end", [4, 0.5]),
    ],
)
def test_slips_in_anchors_that_published_cfgs_have(tmp_path, keys, message, anchors):
    with warnings.catch_warnings(record=True, action="always") as caught:
        model = jdl.darknet.load(write_cfg(tmp_path, f"[yolo]\nclasses=1\n{keys}", 1, 1, 6))
    assert message in str(caught[-1].message)
    jdl.darknet.save_cfg(model, tmp_path / "b.cfg")
    boxes, _ = jdl.darknet.load(tmp_path / "b.cfg").detector_spec.decode([np.zeros((1, 1, 1, 6))], (1, 1))
    assert (boxes[0, 0, 2:] - boxes[0, 0, :2]).tolist() == anchors


UNET = "[conv]\n[max]\nstride=2\n[max]\nstride=4\n[upsample]\nstride=8\n[route]\nlayers=0,-1"


def test_a_size_that_the_strides_do_not_divide_gets_the_nearest_that_work(tmp_path):
    model = jdl.darknet.load(write_cfg(tmp_path, UNET, 32, 48))
    with pytest.raises(jdl.ShapeError, match=r"line 12: layer 4 \[route\].*multiples of 8: try 32x40 or 32x48"):
        model(np.zeros((1, 32, 44, 3)))
    with pytest.raises(jdl.CfgError, match=r"line 12: layer 4 \[route\].*multiples of 8: try 24x48 or 32x48"):
        jdl.darknet.load(write_cfg(tmp_path, UNET, 30, 48))


def test_the_sizes_offered_suit_the_layers_after_the_one_that_fails(tmp_path):
    with pytest.raises(jdl.CfgError, match=r"layer 0 .*multiples of 6: try 12x12 or 18x12"):
        jdl.darknet.load(write_cfg(tmp_path, "[reorg3d]\nstride=2\n[reorg3d]\nstride=3", 15, 12))


@pytest.mark.parametrize(
    ("x", "message"), [(np.zeros((1, 3, 6, 10)), r"\[N, H, W, 3\]"), (np.zeros((1, 6, 10, 3), "u1"), "floating-point")]
)
def test_a_wrong_input_is_named(tmp_path, x, message):
    with pytest.raises(jdl.ShapeError, match=message):
        jdl.darknet.load(write_cfg(tmp_path, "[empty]"))(x)
