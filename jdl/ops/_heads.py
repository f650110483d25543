"""Turns the raw maps of YOLO heads into boxes and scores. Channels are anchor major."""

import jax
import jax.numpy as jnp

from jdl._backend.grids import CLASS_ACTIVATIONS, Anchors, activate_yolo, flatten, place_on_grid, split_anchors
from jdl._backend.windows import Size
from jdl._base import checks


def decode_yolo(
    raw: jax.Array, anchors: Anchors, input_size: Size, *, scale_x_y: float = 1.0, new_coords: bool = False
) -> tuple[jax.Array, jax.Array]:
    """Decodes the input of a [yolo] head (YOLOv3 and later). Nothing is thresholded or clipped.

    Args:
        raw: [N, H, W, A * (5 + classes)]: for each anchor x, y, width, height, objectness and classes.
        anchors: [A, 2], as (width, height) in pixels of the network's input.
        input_size: (height, width) of the network's input.
        scale_x_y: stretches the centre's range about the middle of its cell, so that it can reach the edges.
        new_coords: use Scaled-YOLOv4's coding: `raw` has been through a sigmoid, and a size is 4 * raw^2 * anchor.

    Returns:
        Boxes [N, K, 4] as (x1, y1, x2, y2) in fractions of the input, and scores [N, K, classes] with the
        objectness multiplied in. The K = H * W * A boxes are ordered by row, column and anchor.

    Example:
        >>> boxes, scores = jdl.ops.decode_yolo(jnp.zeros((1, 1, 1, 6)), [(16, 8)], (32, 32))
        >>> print(boxes, scores)
        [[[0.25  0.375 0.75  0.625]]] [[[0.25]]]
    """
    entries, sizes = split_anchors("decode_yolo", raw, anchors, 5)
    height, width = checks.per_axis("decode_yolo", "input_size", input_size, 2)
    # Activating each part alone lets XLA skip the scores of boxes that a later gather leaves out.
    coded = activate_yolo(entries[..., :4], scale_x_y, new_coords)
    growth = 4 * coded[..., 2:] ** 2 if new_coords else jnp.exp(coded[..., 2:])
    boxes = place_on_grid(coded[..., :2], growth, sizes, (height, width))
    objectness, classes = (
        each if new_coords else jax.nn.sigmoid(each) for each in (entries[..., 4:5], entries[..., 5:])
    )
    return flatten(boxes, objectness * classes)


def decode_region(
    raw: jax.Array, anchors: Anchors, *, class_activation: str = "softmax"
) -> tuple[jax.Array, jax.Array]:
    """Decodes the input of YOLOv2's [region] head (Redmon and Farhadi, 2017, arXiv:1612.08242).

    Args:
        raw: [N, H, W, A * (5 + classes)]: for each anchor x, y, width, height, objectness and classes.
        anchors: [A, 2], as (width, height) in cells of the grid.
        class_activation: "softmax", "logistic" or "linear".

    Returns:
        Boxes [N, K, 4] and scores [N, K, classes], in the units and the order of `decode_yolo`.

    Example:
        >>> boxes, scores = jdl.ops.decode_region(jnp.zeros((1, 1, 1, 7)), [(0.5, 1.0)])
        >>> print(boxes, scores)
        [[[0.25 0.   0.75 1.  ]]] [[[0.25 0.25]]]
    """
    checks.choice("decode_region", "class_activation", class_activation, CLASS_ACTIVATIONS)
    entries, sizes = split_anchors("decode_region", raw, anchors, 5)
    offsets = jax.nn.sigmoid(entries[..., :2])
    objectness = jax.nn.sigmoid(entries[..., 4:5])
    boxes = place_on_grid(offsets, jnp.exp(entries[..., 2:4]), sizes, entries.shape[1:3])
    return flatten(boxes, objectness * CLASS_ACTIVATIONS[class_activation](entries[..., 5:]))
