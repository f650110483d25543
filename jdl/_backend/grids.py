"""The steps of decoding an anchor-based head, which its decoders, its losses and Darknet's sections share."""

from collections.abc import Sequence

import chex
import jax
import jax.numpy as jnp
import numpy as np

from jdl._base import checks
from jdl._base.errors import ShapeError

Anchors = jax.Array | np.ndarray | Sequence[Sequence[float]]

CLASS_ACTIVATIONS = {"softmax": jax.nn.softmax, "logistic": jax.nn.sigmoid, "linear": lambda x: x}


def split_anchors(op: str, raw: jax.Array, anchors: Anchors, fixed: int) -> tuple[jax.Array, jax.Array]:
    """Returns entries [N, H, W, A, fixed + classes] and anchors [A, 2], in at least float32."""
    raw = checks.floats(op, "raw", raw, "NHWC")
    sizes = checks.array(op, "anchors", anchors)
    if sizes.ndim != 2 or sizes.shape[1] != 2 or not sizes.size:
        raise ShapeError(f"{op}: anchors must have shape [A, 2], not {sizes.shape}")
    count = len(sizes)
    channels = raw.shape[3]
    if channels % count or channels // count <= fixed:
        raise ShapeError(f"{op}: {count} anchors need {count} * ({fixed} + classes) channels, not {channels}")
    dtype = raw.dtype if raw.dtype.itemsize >= 4 else jnp.float32
    return raw.astype(dtype).reshape(*raw.shape[:3], count, channels // count), sizes.astype(dtype)


def activate_yolo(entries: jax.Array, scale_x_y: float, new_coords: bool) -> jax.Array:
    """What Darknet's [yolo] layer outputs: everything activated but the width and height."""
    squashed = entries if new_coords else jax.nn.sigmoid(entries)
    return jnp.concatenate([stretch_offsets(squashed[..., :2], scale_x_y), entries[..., 2:4], squashed[..., 4:]], -1)


def stretch_offsets(offsets: jax.Array, scale_x_y: float) -> jax.Array:
    return offsets * scale_x_y - (scale_x_y - 1) / 2


def place_on_grid(offsets: jax.Array, growth: jax.Array, anchors: jax.Array, unit: Sequence[int]) -> jax.Array:
    """Returns (cx, cy, w, h) in fractions. `unit` is the (height, width) of the input in the anchors' unit."""
    rows, columns = offsets.shape[1:3]
    cells = np.stack(np.meshgrid(np.arange(columns), np.arange(rows)), -1)[None, :, :, None].astype(offsets.dtype)
    grid = np.array((columns, rows), offsets.dtype).reshape(1, 1, 1, 1, 2)
    extent = np.array(unit[::-1], offsets.dtype).reshape(1, 1, 1, 1, 2)
    return jnp.concatenate([(cells + offsets) / grid, growth * (anchors[None, None, None] / extent)], -1)


def flatten(centred_boxes: jax.Array, scores: jax.Array) -> tuple[jax.Array, jax.Array]:
    chex.assert_equal_shape_prefix([centred_boxes, scores], 4)
    size = centred_boxes[..., 2:]
    corner = centred_boxes[..., :2] - size / 2
    boxes = jnp.concatenate([corner, corner + size], -1)
    return jax.lax.collapse(boxes, 1, 4), jax.lax.collapse(scores, 1, 4)
