"""Boxes as distances from the points of a grid, as anchor-free heads predict them."""

from collections.abc import Sequence

import chex
import jax
import jax.numpy as jnp
import numpy as np

from jdl._backend.dtypes import widen
from jdl._backend.windows import Size
from jdl._base import checks
from jdl._base.errors import ShapeError

RULES = ("yolov8", "yolo26")  # The two ways to decode angles and keypoints.


def grid_points(input_size: Size, strides: Sequence[int] = (8, 16, 32)) -> tuple[np.ndarray, np.ndarray]:
    """Lists the centres of the cells of several maps (Tian et al., 2019, arXiv:1904.01355).

    They depend only on sizes, so they are NumPy arrays, and constants under jit.

    Args:
        input_size: (height, width) of the network's input.
        strides: each map's stride. A map has ceil(height / stride) rows.

    Returns:
        The points [K, 2], as (x, y) in pixels of the input, and each one's stride [K]. They are ordered by map, row
        and column.

    Example:
        >>> points, strides = jdl.ops.grid_points((8, 16), [8, 16])
        >>> print(points.tolist(), strides)
        [[4.0, 4.0], [12.0, 4.0], [8.0, 8.0]] [ 8.  8. 16.]
    """
    size = checks.per_axis("grid_points", "input_size", input_size, 2)
    if not isinstance(strides, Sequence) or not strides:
        raise ShapeError(f"grid_points: strides must be a list with one stride for each map, not {strides!r}")
    strides = [checks.positive("grid_points", "each stride", stride) for stride in strides]
    cells = [np.indices([-(-side // stride) for side in size])[::-1].reshape(2, -1).T for stride in strides]
    steps = np.repeat(np.array(strides, np.float32), list(map(len, cells)))
    return (np.concatenate(cells, dtype=np.float32) + np.float32(0.5)) * steps[:, None], steps


def distances_to_boxes(distances: jax.Array, points: jax.Array | np.ndarray) -> jax.Array:
    """Turns each point's distances to the four sides of its box into (x1, y1, x2, y2).

    Args:
        distances: [..., K, 4], to the left, top, right and bottom.
        points: [K, 2], as (x, y) in the same unit.

    Example:
        >>> print(jdl.ops.distances_to_boxes(jnp.array([[1, 2, 3, 4]]), jnp.array([[10, 20]])))
        [[ 9. 18. 13. 24.]]
    """
    distances, origins, signs = _with_points("distances_to_boxes", "distances", distances, points)
    boxes = origins + signs * distances
    chex.assert_equal_shape([distances, boxes])
    return boxes


def boxes_to_distances(boxes: jax.Array, points: jax.Array | np.ndarray) -> jax.Array:
    """The inverse of `distances_to_boxes`. A point outside its box has a negative distance.

    Args:
        boxes: [..., K, 4], as (x1, y1, x2, y2).
        points: [K, 2], as (x, y) in the same unit.

    Example:
        >>> print(jdl.ops.boxes_to_distances(jnp.array([[9, 18, 13, 24]]), jnp.array([[10, 20]])))
        [[1. 2. 3. 4.]]
    """
    boxes, origins, signs = _with_points("boxes_to_distances", "boxes", boxes, points)
    distances = signs * (boxes - origins)
    chex.assert_equal_shape([boxes, distances])
    return distances


def _with_points(
    op: str, name: str, values: jax.Array, points: jax.Array | np.ndarray
) -> tuple[jax.Array, jax.Array, np.ndarray]:
    """Returns the values, the point for each side, and the direction of each side from it."""
    values = checks.boxes(op, name, values)
    points = checks.array(op, "points", points, "K2").astype(values.dtype)
    if values.ndim < 2 or points.shape != (values.shape[-2], 2):
        raise ShapeError(f"{op}: {name} must be [..., K, 4] and points [K, 2], not {values.shape} and {points.shape}")
    origins = jnp.expand_dims(jnp.concatenate([points, points], 1), range(values.ndim - 2))
    return values, origins, np.array([-1, -1, 1, 1], values.dtype, ndmin=values.ndim)


def decode_distribution(logits: jax.Array) -> jax.Array:
    """Takes the mean of each side's distribution over distances (Li et al., 2020, arXiv:2006.04388).

    A distance is sum(i * softmax(logits)[i]) over the side's bins. With one bin, it is the logit itself.

    Args:
        logits: [..., 4 * bins]: all the bins of the left side, then those of the top, the right and the bottom.

    Returns:
        Distances [..., 4], in strides and in at least float32.

    Example:
        >>> print(jdl.ops.decode_distribution(jnp.zeros(4 * 2)))
        [0.5 0.5 0.5 0.5]
    """
    logits = widen(checks.with_channels("decode_distribution", logits))
    bins, extra = divmod(logits.shape[-1], 4)
    if extra or not bins:
        raise ShapeError(f"decode_distribution: logits must be [..., 4 * bins], not {logits.shape}")
    if bins == 1:
        return logits
    shares = jax.nn.softmax(logits.reshape(*logits.shape[:-1], 4, bins))
    distances = (shares * np.array(range(bins), shares.dtype, ndmin=shares.ndim)).sum(-1)
    chex.assert_shape(distances, (*logits.shape[:-1], 4))
    return distances


def decode_anchor_free(
    box_logits: jax.Array, class_logits: jax.Array, input_size: Size, *, strides: Sequence[int] = (8, 16, 32)
) -> tuple[jax.Array, jax.Array]:
    """Decodes an anchor-free head, such as YOLOv8's. Nothing is thresholded or clipped.

    Args:
        box_logits: [N, K, 4 * bins], which `decode_distribution` turns into distances in strides.
        class_logits: [N, K, classes]. The K cells are in the order of `grid_points`.
        input_size: (height, width) of the network's input.
        strides: each map's stride, the finest first.

    Returns:
        Boxes [N, K, 4] as (x1, y1, x2, y2) in fractions of the input, and scores [N, K, classes].

    Example:
        >>> boxes, scores = jdl.ops.decode_anchor_free(jnp.full((1, 1, 4), 0.25), jnp.zeros((1, 1, 1)), 8, strides=[8])
        >>> print(boxes, scores)
        [[[0.25 0.25 0.75 0.75]]] [[[0.5]]]
    """
    box_logits, class_logits, extent = checked_head("decode_anchor_free", box_logits, class_logits, input_size, strides)
    points, steps = grid_points(input_size, strides)
    distances = decode_distribution(box_logits)
    boxes = distances_to_boxes(
        distances * (steps[None, :, None] / extent).astype(distances.dtype), points / extent[0, :, :2]
    )
    return boxes, jax.nn.sigmoid(class_logits)


def checked_head(
    op: str, box_logits: jax.Array, class_logits: jax.Array, input_size: Size, strides: Sequence[int]
) -> tuple[jax.Array, jax.Array, np.ndarray]:
    """Returns the logits in at least float32, and the input's (width, height, width, height) as [1, 1, 4]."""
    box_logits = checks.floats(op, "box_logits", box_logits, "NKC")
    class_logits = checks.floats(op, "class_logits", class_logits, "NKC")
    points, _, extent = checked_grid(op, input_size, strides)
    cells, (width, height) = len(points), extent.astype(int)
    if box_logits.shape[:2] != class_logits.shape[:2] or box_logits.shape[1] != cells or box_logits.shape[2] % 4:
        raise ShapeError(
            f"{op}: an input of {height}x{width} with strides {tuple(strides)} needs box_logits [N, {cells}, 4 * bins] "
            f"and class_logits [N, {cells}, classes], not {box_logits.shape} and {class_logits.shape}"
        )
    return widen(box_logits), widen(class_logits), np.tile(extent, (1, 1, 2))


def checked_grid(op: str, input_size: Size, strides: Sequence[int]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the results of `grid_points`, and the input's (width, height)."""
    height, width = checks.per_axis(op, "input_size", input_size, 2)
    points, steps = grid_points(input_size, strides)
    if list(strides) != sorted(strides):  # The number of cells would be the same, and so hide the mistake.
        raise ShapeError(f"{op}: the finest map must come first, but the strides are {tuple(strides)}")
    return points, steps, np.array([width, height], np.float32)
