"""The parts of a real-time DETR that have weights."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jdl import ops
from jdl._backend.dtypes import widen
from jdl._backend.sharding import reshape_images
from jdl._base import checks
from jdl._base.errors import JdlError, ShapeError
from jdl._modules.building import cells_of, check_rngs


class DeformableAttention(nnx.Module):
    """`jdl.ops.deformable_attention` with its four linear layers, which have the names of the original's.

    Each query says where its heads look, as offsets from its reference point, and how much each point counts. At
    first each head looks along its own direction, and all points count equally (Zhu et al., 2020, arXiv:2010.04159).

    Args:
        features: the channels of the queries, of every map and of the result.
        num_levels: the number of maps.
        num_heads: the number of heads, which must divide `features`.
        num_points: the points that a head reads from each map.
        rngs: the source of the initial weights.

    Example:
        >>> attention = jdl.nn.DeformableAttention(8, 2, num_heads=2, rngs=nnx.Rngs(0))
        >>> maps = [jnp.ones((1, 4, 6, 8)), jnp.ones((1, 2, 3, 8))]
        >>> jax.eval_shape(attention, jnp.ones((1, 5, 8)), maps, jnp.full((1, 5, 2), 0.5)).shape
        (1, 5, 8)
    """

    def __init__(
        self, features: int, num_levels: int, *, num_heads: int = 8, num_points: int = 4, rngs: nnx.Rngs
    ) -> None:
        op = "DeformableAttention"
        check_rngs(op, rngs)
        counts = {"num_heads": num_heads, "num_levels": num_levels, "num_points": num_points}
        self.points_shape = heads, levels, points = tuple(checks.positive(op, *pair) for pair in counts.items())
        if checks.positive(op, "features", features) % heads:
            raise ShapeError(f"{op}: num_heads={heads} must divide features={features}")
        angles = 2 * np.pi * np.arange(heads) / heads
        directions = np.stack([np.cos(angles), np.sin(angles)], 1)
        directions /= np.abs(directions).max(1, keepdims=True)
        offsets = np.tile(directions[:, None, None] * np.arange(1, points + 1)[:, None], (1, levels, 1, 1))
        blank = functools.partial(nnx.Linear, features, kernel_init=nnx.initializers.zeros, rngs=rngs)
        self.sampling_offsets = blank(
            offsets.size, bias_init=lambda key, shape, dtype: jnp.array(offsets.ravel(), dtype)
        )
        self.attention_weights = blank(heads * levels * points)
        self.value_proj = nnx.Linear(features, features, rngs=rngs)
        self.output_proj = nnx.Linear(features, features, rngs=rngs)

    def __call__(
        self, queries: jax.Array, maps: Sequence[jax.Array], centres: jax.Array, sizes: jax.Array | None = None
    ) -> jax.Array:
        """Returns what each query has read, [N, Q, features].

        Args:
            queries: [N, Q, features], with any position embedding already added.
            maps: a list of [N, H, W, features] maps.
            centres: the reference points, [N, Q, 2], as (x, y) in fractions of the input.
            sizes: the reference boxes' (width, height), in the same form. An offset of `num_points` then reaches a
                box's edge. Without them, offsets count each map's cells.
        """
        op = "DeformableAttention"
        heads, levels, points = self.points_shape
        queries, maps = checks.floats(op, "queries", queries, "NQC"), checks.maps(op, maps, levels)
        features = self.value_proj.in_features
        if any(each.shape[-1] != features for each in (queries, *maps)):
            raise ShapeError(f"{op}: the queries and every map must have {features} channels")
        count = queries.shape[1]

        def reference(name: str, array: jax.Array) -> jax.Array:
            if (array := checks.floats(op, name, array)).shape != (len(queries), count, 2):
                raise ShapeError(f"{op}: {name} must be [{len(queries)}, {count}, 2], not {list(array.shape)}")
            return widen(array)[:, :, None, None, None]

        offsets = reshape_images(widen(self.sampling_offsets(queries)), count, *self.points_shape, 2)
        cells = np.array([each.shape[2:0:-1] for each in maps], np.float32).reshape(1, 1, 1, levels, 1, 2)
        unit = 1 / cells if sizes is None else reference("sizes", sizes) / (2 * points)
        locations = reference("centres", centres) + offsets * unit
        weights = jax.nn.softmax(reshape_images(widen(self.attention_weights(queries)), count, heads, levels * points))
        values = [reshape_images(self.value_proj(x), *x.shape[1:3], heads, features // heads) for x in maps]
        return self.output_proj(
            ops.deformable_attention(values, locations, reshape_images(weights, count, *self.points_shape))
        )


class QuerySelection(nnx.Module):
    """Proposes a box and classes for every cell, and makes a decoder's queries of the best (arXiv:2304.08069).

    It takes a list of [N, H, W, features] maps, the finest first, and returns three arrays for the cells that
    `jdl.ops.select_queries` picks: their features [N, count, features], their box logits [N, count, 4], and their class
    logits [N, count, num_classes]. A box logit's sigmoid is a centre and a size, in fractions of the input. Train
    the proposals with `jdl.ops.set_loss`, as you do each layer of the decoder.

    Args:
        features: the channels of every map.
        num_classes: the number of classes. There is no background class.
        count: the number of queries.
        anchor_size: the side of the finest map's first boxes, in fractions of the input. It doubles with each map.
        rngs: the source of the initial weights.

    Example:
        >>> selection = jdl.nn.QuerySelection(8, 3, count=1, anchor_size=0.25, rngs=nnx.Rngs(0))
        >>> _, box_logits, _ = selection([jnp.ones((1, 1, 1, 8))])
        >>> print(jax.nn.sigmoid(box_logits).round(3))
        [[[0.5  0.5  0.25 0.25]]]
    """

    def __init__(
        self, features: int, num_classes: int, *, count: int = 300, anchor_size: float = 0.05, rngs: nnx.Rngs
    ) -> None:
        op = "QuerySelection"
        check_rngs(op, rngs)
        if not 0 < anchor_size < 1:
            raise JdlError(f"{op}: anchor_size is a fraction of the input, not {anchor_size!r}")
        linear = functools.partial(nnx.Linear, checks.positive(op, "features", features), rngs=rngs)
        self.project = nnx.Sequential(linear(features), nnx.LayerNorm(features, epsilon=1e-5, rngs=rngs))
        prior = nnx.initializers.constant(-math.log(99))  # a score of 0.01
        self.classes = linear(checks.positive(op, "num_classes", num_classes), bias_init=prior)
        last = linear(4, kernel_init=nnx.initializers.zeros)
        self.boxes = nnx.Sequential(linear(features), nnx.relu, linear(features), nnx.relu, last)
        self.count = checks.positive(op, "count", count)
        self.anchor_size = anchor_size

    def __call__(self, maps: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array, jax.Array]:
        features = self.classes.in_features
        if not isinstance(maps, Sequence) or {(each.ndim, each.shape[-1]) for each in maps} != {(4, features)}:
            raise ShapeError(f"QuerySelection: needs a list of [N, H, W, {features}] maps")
        anchors = np.concatenate([_anchors(x.shape[1:3], self.anchor_size * 2**i) for i, x in enumerate(maps)])
        cells = self.project(cells_of(maps, features))
        box_logits = widen(self.boxes(cells)) + np.log(anchors / (1 - anchors), dtype=np.float32)[None]
        class_logits, cells, box_logits = ops.select_queries(self.classes(cells), cells, box_logits, count=self.count)
        return cells, box_logits, class_logits


def _anchors(shape: tuple[int, ...], side: float) -> np.ndarray:
    """Returns each cell's centre and this size, [K, 4], in fractions."""
    centres = ops.grid_points(shape, [1])[0] / shape[::-1]
    return np.concatenate([centres, np.full_like(centres, min(side, 0.99))], 1)
