"""The DETR's modules against Hugging Face's transformers and NumPy."""

import jax
import numpy as np
import pytest
from flax import nnx

import jdl
from jdl import nn
from tests.support import DATA, assert_close, normal, randomised

CASE = dict(np.load(DATA / "detr" / "attention-module.npz"))
MAPS = [CASE["map_0"], CASE["map_1"]]


def test_deformable_attention_takes_the_originals_state_dict_and_gives_its_values():
    attention = nn.DeformableAttention(8, 2, num_heads=2, num_points=3, rngs=nnx.Rngs(0))
    jdl.load_state_dict(attention, {name[6:]: CASE[name] for name in CASE if name.startswith("state.")})
    run = jax.jit(lambda *references: attention(CASE["queries"], MAPS, *references))
    centres, sizes = np.split(CASE["references"], 2, 2)
    assert_close(run(centres), CASE["by_points"])
    assert_close(run(centres, sizes), CASE["by_boxes"])
    with pytest.raises(jdl.ShapeError, match=r"centres must be \[2, 5, 2\], not \[2, 5, 4\]"):
        run(CASE["references"])


def test_each_fresh_head_looks_along_its_own_direction():
    attention = nn.DeformableAttention(4, 2, num_heads=4, num_points=2, rngs=nnx.Rngs(0))
    want = [[[[x, y], [2 * x, 2 * y]]] * 2 for x, y in ((1, 0), (0, 1), (-1, 0), (0, -1))]
    assert_close(attention.sampling_offsets(normal(0, 1, 4)).reshape(4, 2, 2, 2), want)


def test_query_selection_picks_the_best_cells_with_their_anchors():
    selection = randomised(nn.QuerySelection(8, 3, count=12, anchor_size=0.1, rngs=nnx.Rngs(0)))
    selection.boxes.layers[-1].kernel[...] = normal(0, 8, 4)

    def linear(layer, x):
        return x @ np.asarray(layer.kernel[...], float) + np.asarray(layer.bias[...])

    first, norm = selection.project.layers
    y = linear(first, np.concatenate([each.reshape(2, -1, 8) for each in MAPS], 1))
    y = (y - y.mean(2, keepdims=True)) / np.sqrt(y.var(2, keepdims=True) + 1e-5)
    y = y * np.asarray(norm.scale[...]) + np.asarray(norm.bias[...])
    levels = ((4, 6, 0.1), (2, 3, 0.2))
    anchors = np.array([[(j + 0.5) / w, (i + 0.5) / h, s, s] for h, w, s in levels for i, j in np.ndindex(h, w)])
    a, b, c = selection.boxes.layers[::2]
    boxes = linear(c, linear(b, linear(a, y).clip(0)).clip(0)) + np.log(anchors / (1 - anchors))
    classes = linear(selection.classes, y)
    best = np.argsort(-classes.max(2))[:, :12, None]
    assert best.max() >= 24  # some are the second map's
    want = tuple(np.take_along_axis(each, best, 1) for each in (y, boxes, classes))
    jax.tree.map(assert_close, jax.jit(lambda maps: selection(maps))(MAPS), want)
