import numpy as np
import pytest

import jdl
from jdl.darknet._config import edited, read_config
from jdl.darknet._loading import from_config
from tests.support import DATA, normal, write_cfg

UNTIDY = """[Network]
Height = 6
width=10 # wide
channels=3
B1=0.9
steps=10, 20,
[conv]
filters=12
filters=7
size=
activation=linear # Darknet runs relu
[conv]
filters=12
activation=Leaky
[route]
layers=-1, # one, not two
[YOLO]
classes=1
num=2
jitter=.3
"""
TIDY = """[net]
height=6
width=10
channels=3
B1=0.9
steps=10,20

[convolutional]
filters=12
activation=relu

[convolutional]
filters=12
activation=leaky

[route]
layers=-1

[yolo]
classes=1
num=2
jitter=.3
"""


def test_a_saved_cfg_says_plainly_what_was_read(tmp_path):
    (tmp_path / "a.cfg").write_bytes(UNTIDY.replace("\n", "\r\n").encode("utf-16"))
    with pytest.warns(jdl.JdlWarning):
        model = jdl.darknet.load(tmp_path / "a.cfg")
    jdl.darknet.save_cfg(model, tmp_path / "b.cfg")
    assert (tmp_path / "b.cfg").read_bytes() == TIDY.encode()
    again = read_config(tmp_path / "b.cfg", "alexeyab")
    assert [layer.section for layer in again.layers] == [layer.section for layer in model._config.layers]


def test_edited_keys_are_read_again_and_saved(tmp_path):
    config = read_config(write_cfg(tmp_path, "[conv]\nfilters=6\nstride=2\n[yolo]\nclasses=1"), "alexeyab")
    changes = {-1: {"width": "12"}, 0: {"filters": "8", "stride": None}, 1: {"classes": "3", "anchors": "4, 5"}}
    jdl.darknet.save_cfg(from_config(edited(config, changes)), tmp_path / "b.cfg")
    model = jdl.darknet.load(tmp_path / "b.cfg")
    assert (model.classes, model._shapes[-1], model._config.layers[1].section.anchors) == (3, (6, 12, 8), (4, 5))
    with pytest.raises(jdl.CfgError, match="line 6: filters must be at least 1"):
        edited(config, {0: {"filters": "0"}})


def test_a_backbone_loads_on_request_and_the_rest_stays_fresh(tmp_path):
    case, path = DATA / "layers" / "conv-bn", tmp_path / "net.conv.1"
    whole = jdl.darknet.load(case / "net.cfg", case / "net.weights")
    first = whole.layers[0].kernel
    data = (case / "net.weights").read_bytes()[: 20 + 4 * (first.size + 4 * first.shape[-1])]
    path.write_bytes(data)
    with pytest.raises(jdl.WeightsError, match=r"just before layer 1 .*partial=True"):
        jdl.darknet.load(case / "net.cfg", path)
    model, x = jdl.darknet.load(case / "net.cfg", path, partial=True), normal(0, 1, *whole.input_shape)
    assert (whole.fresh_layers, model.fresh_layers) == ((), (1,))
    np.testing.assert_array_equal(model.activations(x)[0], whole.activations(x)[0])
    assert np.isfinite(model(x)).all() and not np.allclose(model(x), whole(x))
    for length in (20, len(data) - 4):
        path.write_bytes(data[:length])
        with pytest.raises(jdl.WeightsError, match="It is truncated"):
            jdl.darknet.load(case / "net.cfg", path, partial=True)
