"""Box formats, areas and overlaps."""

from collections.abc import Callable, Sequence

import chex
import jax
import jax.numpy as jnp

from jdl._backend.overlaps import area, complete_iou, distance_iou, generalized_iou, plain_iou
from jdl._base import checks
from jdl._base.errors import ShapeError

FORMATS = ("xyxy", "xywh", "cxcywh")
KINDS: dict[str, Callable[[jax.Array, jax.Array], jax.Array]] = {
    "iou": plain_iou,
    "giou": generalized_iou,
    "diou": distance_iou,
    "ciou": complete_iou,
}


def convert_boxes(boxes: jax.Array, source: str, target: str) -> jax.Array:
    """Converts boxes from one format to another.

    Args:
        boxes: [..., 4].
        source: their format: "xyxy" (corners), "xywh" (top left and size) or "cxcywh" (centre and size).
        target: the format of the result, from the same three.

    Example:
        >>> print(jdl.ops.convert_boxes(jnp.array([5.0, 5.0, 4.0, 2.0]), "cxcywh", "xyxy"))
        [3. 4. 7. 6.]
    """
    boxes = checks.boxes("convert_boxes", "boxes", boxes)
    for format_ in (source, target):
        checks.choice("convert_boxes", "format", format_, FORMATS)
    if source == target:
        return boxes
    point = boxes[..., :2]
    second = boxes[..., 2:]
    size = second - point if source == "xyxy" else second
    corner = point - size / 2 if source == "cxcywh" else point
    halves = {"xyxy": (corner, corner + size), "xywh": (corner, size), "cxcywh": (corner + size / 2, size)}
    converted = jnp.concatenate(halves[target], -1)
    chex.assert_equal_shape([boxes, converted])
    return converted


def box_area(boxes: jax.Array) -> jax.Array:
    """Computes max(x2 - x1, 0) * max(y2 - y1, 0). An inverted box has no area, unlike in torchvision.

    Args:
        boxes: [..., 4], as (x1, y1, x2, y2).

    Returns:
        [...], in at least float32.

    Example:
        >>> print(jdl.ops.box_area(jnp.array([[1, 1, 4, 3], [4, 3, 1, 1]])))
        [6. 0.]
    """
    boxes = checks.boxes("box_area", "boxes", boxes)
    areas = area(boxes)
    chex.assert_shape(areas, boxes.shape[:-1])
    return areas


def clip_boxes(boxes: jax.Array, size: jax.Array | float | Sequence[float]) -> jax.Array:
    """Clips boxes to an image: x to [0, width], and y to [0, height]. A box outside it is left with no area.

    Args:
        boxes: [..., 4], as (x1, y1, x2, y2).
        size: the image's (height, width), or one number for both: 1 for boxes in fractions. It may be traced, so
            `jax.vmap` gives each image its own.

    Returns:
        [..., 4], in at least float32.

    Example:
        >>> print(jdl.ops.clip_boxes(jnp.array([-2, 1, 9, 9]), (4, 6)))
        [0. 1. 6. 4.]
    """
    boxes = checks.boxes("clip_boxes", "boxes", boxes)
    sides = checks.array("clip_boxes", "size", size).astype(boxes.dtype)
    if sides.shape not in ((), (2,)):
        raise ShapeError(f"clip_boxes: size must be one number or (height, width), but its shape is {sides.shape}")
    height, width = jnp.broadcast_to(sides, (2,))
    limits = jnp.expand_dims(jnp.stack([width, height, width, height]), range(boxes.ndim - 1))
    # Unlike `jnp.clip`, this leaves a coordinate that lies on the edge its whole gradient.
    clipped = jnp.where(boxes < 0, 0, jnp.where(boxes > limits, limits, boxes))
    chex.assert_equal_shape([boxes, clipped])
    return clipped


def box_iou(a: jax.Array, b: jax.Array, *, kind: str = "iou") -> jax.Array:
    """Computes the intersection over union of boxes, or one of its refinements.

    For all pairs, pass `a[:, None]` and `b[None]`. Empty, inverted and all-zero boxes have no area, and
    give finite values and gradients.

    Args:
        a: [..., 4], as (x1, y1, x2, y2).
        b: [..., 4]. Its leading axes broadcast against those of `a`.
        kind: "iou"; "giou" (Rezatofighi et al., 2019, arXiv:1902.09630); "diou" or "ciou" (Zheng et al., 2020,
            arXiv:1911.08287). CIoU's weight alpha is a constant to the gradient.

    Example:
        >>> print(jdl.ops.box_iou(jnp.array([0, 0, 2, 2]), jnp.array([0, 0, 2, 1])))
        0.5
    """
    checks.choice("box_iou", "kind", kind, KINDS)
    return KINDS[kind](*paired("box_iou", checks.boxes("box_iou", "a", a), checks.boxes("box_iou", "b", b)))


def paired(op: str, a: jax.Array, b: jax.Array, item_rank: int = 1) -> tuple[jax.Array, jax.Array]:
    """Gives two arrays the same rank, and checks that all but their last `item_rank` axes broadcast."""
    try:
        rank = len(jnp.broadcast_shapes(a.shape[:-item_rank], b.shape[:-item_rank])) + item_rank
    except ValueError:
        raise ShapeError(
            f"{op}: shapes {a.shape} and {b.shape} do not broadcast; for all pairs pass a[:, None] and b[None]"
        ) from None
    return jnp.expand_dims(a, range(rank - a.ndim)), jnp.expand_dims(b, range(rank - b.ndim))


def at_least_float32(values: jax.Array) -> jax.Array:
    """Converts coordinates of any dtype. An area in pixels would overflow float16."""
    return values if values.dtype == jnp.float64 else values.astype(jnp.float32)
