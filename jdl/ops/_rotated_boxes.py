"""Rotated boxes: their corners and overlaps. A box is (x, y, width, height, angle), in pixels and radians."""

import jax

from jdl._backend import rotated
from jdl._backend.sharding import per_shard
from jdl._base import checks
from jdl._base.errors import ShapeError
from jdl.ops._boxes import at_least_float32, paired


def rotated_to_corners(boxes: jax.Array) -> jax.Array:
    """Lists the four corners of rotated boxes.

    Args:
        boxes: [..., 5], as the centre's x and y, the width, the height, and the angle in radians. The width lies along
            (cos, sin). With y down, a positive angle is clockwise on the screen.

    Returns:
        [..., 4, 2], as (x, y). At angle 0 the order is bottom right, top right, top left and bottom left.

    Example:
        >>> print(jdl.ops.rotated_to_corners(jnp.array([10, 20, 4, 2, 0])).tolist())
        [[12.0, 21.0], [12.0, 19.0], [8.0, 19.0], [8.0, 21.0]]
    """
    return rotated.corners_of(checked_rotated("rotated_to_corners", "boxes", boxes))


def corners_to_rotated(corners: jax.Array) -> jax.Array:
    """Fits the rotated box of least area around points, such as the corners of a box that has been stretched.

    Args:
        corners: [..., P, 2], as (x, y) in pixels and in any order. P is usually 4. Memory grows with P cubed.

    Returns:
        [..., 5], with the longer side as the width, and an angle from -pi / 4 to 3 pi / 4.

    Example:
        >>> box = jdl.ops.corners_to_rotated(jnp.array([[0, 0], [2, 0], [2, 4], [0, 4]]))
        >>> print(np.round(box.tolist(), 3))
        [1.    2.    4.    2.    1.571]
    """
    corners = checks.array("corners_to_rotated", "corners", corners)
    if corners.ndim < 2 or corners.shape[-1] != 2 or corners.shape[-2] < 2:
        raise ShapeError(f"corners_to_rotated: corners must be [..., P, 2], with P at least 2, not {corners.shape}")
    fit = jax.jit(rotated.fit_rectangle)
    return per_shard(fit, at_least_float32(corners)) if corners.ndim > 2 else fit(at_least_float32(corners))


def rotated_bounds(boxes: jax.Array) -> jax.Array:
    """Computes the smallest upright box around each rotated box.

    Args:
        boxes: [..., 5], as `rotated_to_corners` takes them.

    Returns:
        [..., 4], as (x1, y1, x2, y2).

    Example:
        >>> print(jdl.ops.rotated_bounds(jnp.array([10, 20, 4, 2, jnp.pi / 2])))
        [ 9. 18. 11. 22.]
    """
    return rotated.bounds_of(checked_rotated("rotated_bounds", "boxes", boxes))


def rotated_box_iou(a: jax.Array, b: jax.Array) -> jax.Array:
    """Computes the exact intersection over union of rotated boxes.

    For all pairs, pass `a[:, None]` and `b[None]`. It is differentiable in all five numbers of both boxes. Values and
    gradients are finite also where edges coincide, and for boxes with no area, whose IoU is 0.

    Args:
        a: [..., 5], as `rotated_to_corners` takes them. The unit must be the same on both axes.
        b: [..., 5]. Its leading axes broadcast against those of `a`.

    Example:
        >>> square, turned = jnp.array([0, 0, 2, 2, 0]), jnp.array([0, 0, 2, 2, jnp.pi / 4])
        >>> print(f"{jdl.ops.rotated_box_iou(square, turned):.4f}")
        0.7071
    """
    op = "rotated_box_iou"
    return jax.jit(rotated.rotated_iou)(*paired(op, checked_rotated(op, "a", a), checked_rotated(op, "b", b)))


def probabilistic_iou(a: jax.Array, b: jax.Array) -> jax.Array:
    """Computes ProbIoU, a smooth similarity of rotated boxes (Murrugarra-Llerena et al., 2021, arXiv:2106.06072).

    Each box stands for a Gaussian with the variances width^2 / 12 and height^2 / 12 along its axes. With B their
    Bhattacharyya distance, the result is 1 - sqrt(1 - exp(-B)). Unlike the IoU it has a gradient for boxes that lie
    apart. It usually reads higher than the IoU, and ignores a square's angle.

    Args:
        a: [..., 5], as `rotated_to_corners` takes them. Use pixels: an epsilon of 1e-7 distorts tiny boxes.
        b: [..., 5]. Its leading axes broadcast against those of `a`.

    Example:
        >>> print(f"{jdl.ops.probabilistic_iou(jnp.array([0, 0, 40, 20, 0]), jnp.array([10, 0, 40, 20, 0])):.3f}")
        0.701
    """
    op = "probabilistic_iou"
    return jax.jit(rotated.gaussian_iou)(*paired(op, checked_rotated(op, "a", a), checked_rotated(op, "b", b)))


def checked_rotated(op: str, name: str, boxes: jax.Array) -> jax.Array:
    boxes = checks.array(op, name, boxes)
    if boxes.shape[-1:] != (5,):
        raise ShapeError(f"{op}: {name} must have shape [..., 5], as (x, y, width, height, angle), not {boxes.shape}")
    return at_least_float32(boxes)
