"""The geometry of rotated boxes, for JAX and NumPy arrays alike.

A box is [..., 5]: its centre, its width and height, and its angle in radians. The width lies along (cos, sin). Two
arrays of boxes must have the same rank, and broadcast.
"""

import math

import numpy as np

from jdl._backend.overlaps import Array, columns, namespace, ratio

_CORNERS = ((1, 1), (1, -1), (-1, -1), (-1, 1))  # Each corner's side of the centre, along the width and the height.


def turned(x: Array, y: Array, angle: Array) -> tuple[Array, Array]:
    """Rotates vectors by an angle. Minus a box's angle takes them into that box's frame."""
    xp = namespace(angle)
    cos, sin = xp.cos(angle), xp.sin(angle)
    return x * cos - y * sin, x * sin + y * cos


def corners_of(boxes: Array) -> Array:
    """Returns the corners [..., 4, 2], in order around each box."""
    xp = namespace(boxes)
    return xp.moveaxis(xp.stack(_corners(*columns(boxes)), -1), 0, -2)


def bounds_of(boxes: Array) -> Array:
    """Returns the smallest upright boxes [..., 4] that hold the boxes."""
    xp = namespace(boxes)
    x, y, width, height, angle = columns(boxes)
    cos, sin = abs(xp.cos(angle)), abs(xp.sin(angle))
    across, down = (width * cos + height * sin) / 2, (width * sin + height * cos) / 2
    return xp.stack([x - across, y - down, x + across, y + down], -1)


def fit_rectangle(points: Array) -> Array:
    """Returns the box of least area around points [..., P, 2], with width >= height and -pi/4 <= angle < 3pi/4.

    One of its sides lies on a line through two of the points, so it tries every pair. Its memory grows with P cubed.
    """
    xp = namespace(points)
    middle = points.mean(-2, keepdims=True)
    x, y = columns(points - middle)
    first, second = np.triu_indices(points.shape[-2], 1)
    across, down = x[..., second] - x[..., first], y[..., second] - y[..., first]
    angles = xp.arctan2(down, xp.where(abs(across) + abs(down) < 1e-9, 1, across))
    u, v = turned(x[..., None, :], y[..., None, :], -angles[..., None])
    left, right, top, bottom = u.min(-1), u.max(-1), v.min(-1), v.max(-1)
    areas = (right - left) * (bottom - top)
    # Two sides often give exactly the same area. The first pair then wins, whatever the rounding.
    best = (areas <= areas.min(-1, keepdims=True) * (1 + 1e-5)).argmax(-1, keepdims=True)
    best = best == xp.arange(len(first)).reshape((1,) * (x.ndim - 1) + (-1,))
    left, right, top, bottom, angle = (xp.where(best, each, 0).sum(-1) for each in (left, right, top, bottom, angles))

    x, y = turned((left + right) / 2, (top + bottom) / 2, angle)
    width, height = right - left, bottom - top
    upright = width < height
    angle = (xp.where(upright, angle + math.pi / 2, angle) + math.pi / 4) % math.pi - math.pi / 4
    width, height = xp.where(upright, height, width), xp.where(upright, width, height)
    return xp.stack([middle[..., 0, 0] + x, middle[..., 0, 1] + y, width, height, angle], -1)


def rotated_area(boxes: Array) -> Array:
    width, height = _size(boxes)
    return width * height


def rotated_intersection(a: Array, b: Array) -> Array:
    """Returns the area that two boxes share."""
    x, y = turned(b[..., 0] - a[..., 0], b[..., 1] - a[..., 1], -a[..., 4])
    shared = _area_within(*_corners(x, y, *_size(b), b[..., 4] - a[..., 4]), *_size(a))
    return _at_most(_at_most(shared, rotated_area(a)), rotated_area(b))


def rotated_iou(a: Array, b: Array) -> Array:
    shared = rotated_intersection(a, b)
    return ratio(shared, rotated_area(a) + rotated_area(b) - shared)


def gaussian_iou(a: Array, b: Array) -> Array:
    """Returns ProbIoU. Each term is a sum of positive parts, since the usual determinants cancel for thin boxes."""
    xp = namespace(a, b)
    epsilon = 1e-7
    x, y = b[..., 0] - a[..., 0], b[..., 1] - a[..., 1]
    (a_long, a_short), (b_long, b_short) = ([side**2 / 12 for side in _size(each)] for each in (a, b))
    (a_u, a_v), (b_u, b_v) = turned(x, y, -a[..., 4]), turned(x, y, -b[..., 4])
    cos, sin = turned(xp.cos(b[..., 4]), xp.sin(b[..., 4]), -a[..., 4])
    determinant = (
        a_long * a_short
        + b_long * b_short
        + (a_long * b_short + a_short * b_long) * cos**2
        + (a_long * b_long + a_short * b_short) * sin**2
    )
    shift = (a_short * a_u**2 + a_long * a_v**2 + b_short * b_u**2 + b_long * b_v**2) / (4 * (determinant + epsilon))
    shape = xp.log(determinant / (rotated_area(a) * rotated_area(b) / 36 + epsilon) + epsilon) / 2
    return 1 - xp.sqrt(epsilon - xp.expm1(-xp.clip(shift + shape, epsilon, 100)))


def _size(boxes: Array) -> tuple[Array, Array]:
    xp = namespace(boxes)
    return xp.maximum(boxes[..., 2], 0), xp.maximum(boxes[..., 3], 0)


def _corners(x: Array, y: Array, width: Array, height: Array, angle: Array) -> tuple[Array, Array]:
    """Returns the corners' x and y, each [4, ...]. The corners come first, so that the boxes' axis vectorises."""
    signs = np.array(_CORNERS, width.dtype).T.reshape((2, 4) + (1,) * width.ndim) / 2
    across, down = turned(width[None] * signs[0], height[None] * signs[1], angle[None])
    return x[None] + across, y[None] + down


def _area_within(x: Array, y: Array, width: Array, height: Array) -> Array:
    """Returns the area of a polygon, with corners [P, ...], inside an upright box that is centred on the origin.

    Clamping the polygon's outline to the box gives a curve that encloses exactly that area, so the area is the
    integral of clamp(y) d clamp(x) along the edges. Unlike clipping polygons, this lists and sorts no vertices, and it
    is continuous where edges touch or coincide.
    """
    xp = namespace(x, width)
    rise = xp.roll(y, -1, 0) - y
    left, right, enters, leaves = _clamp_segments(x, xp.roll(x, -1, 0), width[None] / 2)
    start, end, enters, leaves = _clamp_segments(y + enters * rise, y + leaves * rise, height[None] / 2)
    strips = (right - left) * (start + (end - start) * (1 - (enters + leaves) / 2))
    shared = abs(strips.sum(0))
    # The strips of a polygon that misses the box cancel only up to rounding, and its area must be exactly 0.
    return xp.where(shared <= 2 * xp.finfo(strips.dtype).eps * abs(strips).sum(0), 0, shared)


def _clamp_segments(start: Array, end: Array, limit: Array) -> tuple[Array, Array, Array, Array]:
    """Clamps both ends to [-limit, limit], and returns them with how far along, from 0 to 1, each lies."""
    xp = namespace(start, limit)
    first, last = (-_at_most(-_at_most(each, limit), limit) for each in (start, end))
    length = xp.where(first == last, 1, end - start)
    before, after = (xp.where(first == last, 0, gap) / length for gap in (first - start, end - last))
    return first, last, before, 1 - after


def _at_most(values: Array, limit: Array) -> Array:
    """Unlike `minimum`, this gives `values` the whole gradient at a tie."""
    return namespace(values, limit).where(values > limit, limit, values)
