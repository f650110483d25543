"""For each op, a strategy that draws its shapes and options and pairs it with its oracle."""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment

from jdl import ops
from tests import oracles
from tests.support import normal

BATCH = 4  # one image for each host device


class Case(NamedTuple):
    function: Callable  # of the arguments
    oracle: Callable
    arguments: tuple  # the first has the batch axis
    batched: int = 1  # how many of them have it
    held: Callable | None = None  # The oracle for derivatives, if the op holds some of its parts constant.


def arrays(draw, *shapes):
    seed = draw(st.integers(0, 1 << 20))
    return tuple(normal(seed + index, *shape) for index, shape in enumerate(shapes))


def several(draw, count, low, high):
    return tuple(draw(st.integers(low, high)) for _ in range(count))


def image_shape(draw, least=1, channels=None):
    height = draw(st.integers(least, least + 4))
    return BATCH, height, height + draw(st.integers(1, 3)), channels or draw(st.integers(1, 5))


def convolution(draw, rank, implementation):
    most = 3 if rank == 2 else 2
    window, strides, dilation = (several(draw, rank, 1, most), several(draw, rank, 1, most), several(draw, rank, 1, 2))
    padding = [several(draw, 2, 0, 2) for _ in range(rank)]
    groups, inputs, filters = several(draw, 3, 1, 3)
    size = [
        (w - 1) * d + 1 + axis + draw(st.integers(0, 3))
        for axis, (w, d) in enumerate(zip(window, dilation, strict=True))
    ]
    shapes = [(BATCH, *size, groups * inputs), (*window, inputs, groups * filters), (groups * filters,)]
    activation = draw(st.sampled_from(list(oracles.ACTIVATIONS)))
    options = {"strides": strides, "padding": padding, "kernel_dilation": dilation, "feature_group_count": groups}
    conv = ops.conv2d if rank == 2 else ops.conv3d
    return Case(
        lambda *args: conv(*args, **options, activation=activation, implementation=implementation),
        lambda x, k, b=None: oracles.conv(x, k, b, strides, padding, dilation, groups, activation),
        arrays(draw, *shapes[: draw(st.sampled_from([3, 2]))]),
    )


def conv2d(draw, implementation):
    return convolution(draw, 2, implementation)


def conv3d(draw, implementation):
    return convolution(draw, 3, implementation)


def conv_transpose2d(draw):
    window, strides, dilation = several(draw, 2, 2, 4), several(draw, 2, 1, 3), several(draw, 2, 1, 2)
    padding, extra = [several(draw, 2, 0, 1) for _ in range(2)], several(draw, 2, 0, 1)
    groups, inputs, filters = several(draw, 3, 1, 3)
    activation = draw(st.sampled_from(list(oracles.ACTIVATIONS)))
    options = {"strides": strides, "padding": padding, "kernel_dilation": dilation, "feature_group_count": groups}
    return Case(
        lambda *args: ops.conv_transpose2d(*args, **options, output_padding=extra, activation=activation),
        lambda *args: oracles.conv_transpose(*args, strides, padding, extra, dilation, groups, activation),
        arrays(draw, image_shape(draw, 2, groups * inputs), (*window, inputs, groups * filters), (groups * filters,)),
    )


def deform_conv2d(draw):
    window, strides, dilation = several(draw, 2, 1, 2), several(draw, 2, 1, 2), several(draw, 2, 1, 2)
    padding, (groups, offset_groups) = [several(draw, 2, 0, 1) for _ in range(2)], several(draw, 2, 1, 2)
    shape, kernel = (BATCH, 3, 4, 4), (*window, 4 // groups, 2 * groups)
    grid = oracles.conv(np.zeros(shape), np.zeros(kernel), None, strides, padding, dilation, groups).shape[:3]
    taps = offset_groups * window[0] * window[1]
    options = {"strides": strides, "padding": padding, "kernel_dilation": dilation, "feature_group_count": groups}
    return Case(
        lambda x, offset, mask, *weights: ops.deform_conv2d(x, offset, *weights, mask=mask, **options),
        lambda *args: oracles.deform_conv(*args, strides, padding, dilation, groups),
        arrays(draw, shape, (*grid, 2 * taps), (*grid, taps), kernel, kernel[3:]),
        3,
    )


def reorg(draw, implementation):
    s, layout, inverse = (draw(st.integers(2, 3)), draw(st.sampled_from(["reorg", "reorg3d"])), draw(st.booleans()))
    rows, depth = several(draw, 2, 1, 2)
    shape = (BATCH, rows, rows + 1, depth * s**4) if inverse else (BATCH, rows * s, (rows + 1) * s, depth * s * s)
    return Case(
        lambda x: ops.reorg(x, s, layout=layout, inverse=inverse, implementation=implementation),
        lambda x: (oracles.inverse_reorg if inverse else oracles.reorg)(x, s, layout),
        arrays(draw, shape),
    )


def space_to_depth(draw):
    s, (n, h, w, c) = draw(st.integers(1, 3)), image_shape(draw)
    x = arrays(draw, (n, h * s, w * s, c))
    return Case(lambda x: ops.space_to_depth(x, s), lambda x: oracles.reorg(x, s, "reorg3d"), x)


def depth_to_space(draw):
    s, (n, h, w, c) = draw(st.integers(1, 3)), image_shape(draw)
    x = arrays(draw, (n, h, w, c * s * s))
    return Case(lambda x: ops.depth_to_space(x, s), lambda x: oracles.inverse_reorg(x, s, "reorg3d"), x)


def pooling(draw, function, reduce):
    window, strides, ceil_mode = several(draw, 2, 1, 3), several(draw, 2, 1, 3), draw(st.booleans())
    padding = [several(draw, 2, 0, extent - 1) for extent in window]
    return Case(
        lambda x: function(x, window, strides=strides, padding=padding, ceil_mode=ceil_mode),
        lambda x: oracles.pool(x, reduce, window, strides, padding, ceil_mode),
        arrays(draw, image_shape(draw, 3)),
    )


def max_pool(draw):
    return pooling(draw, ops.max_pool, np.max)


def avg_pool(draw):
    return pooling(draw, ops.avg_pool, np.mean)


def upsample(draw):
    factor = several(draw, 2, 1, 3)
    x = arrays(draw, image_shape(draw))
    return Case(lambda x: ops.upsample(x, factor), lambda x: x.repeat(factor[0], 1).repeat(factor[1], 2), x)


def resize(draw):
    size, method = several(draw, 2, 2, 9), draw(st.sampled_from(["bilinear", "nearest"]))
    return Case(
        lambda x: ops.resize(x, size, method=method, rule="pytorch"),
        lambda x: oracles.resize(x, size, method),
        arrays(draw, image_shape(draw, 2)),
    )


def crop(draw):
    shape, (height, width) = image_shape(draw, 3), several(draw, 2, 1, 3)
    top, left = (shape[1] - height) // 2, (shape[2] - width) // 2
    x = arrays(draw, shape)
    return Case(lambda x: ops.crop(x, (height, width)), lambda x: x[:, top : top + height, left : left + width], x)


def concat(draw):
    shapes = [(*shape[:3], c) for shape in [image_shape(draw)] for c in several(draw, 3, 1, 4)]
    return Case(ops.concat, lambda *xs: np.concatenate(xs, 3), arrays(draw, *shapes), 3)


def merge_sum(draw):
    shape = image_shape(draw)
    return Case(
        lambda a, b, w: ops.merge_sum(ops.merge_sum(a, b, weights=w), a, b),
        lambda a, b, w: a * (w[0] + 1) + b * (w[1] + 1),
        arrays(draw, shape, shape, draw(st.sampled_from([(2,), (2, shape[3])]))),
        2,
    )


def activate(draw):
    name = draw(st.sampled_from(list(oracles.ACTIVATIONS)[::-1]))
    return Case(lambda x: ops.activate(x, name), oracles.ACTIVATIONS[name], arrays(draw, image_shape(draw)))


def batch_norm(draw):
    shape, outside = image_shape(draw), draw(st.booleans())
    x, mean, variance, scale, bias = arrays(draw, shape, *[shape[3:]] * 4)
    return Case(
        lambda *args: ops.batch_norm(*args, epsilon=0.01, epsilon_outside=outside),
        lambda x, m, v, s, b: (x - m) / (v**0.5 + 0.01 if outside else (v + 0.01) ** 0.5) * s + b,
        (x, mean, abs(variance) + 0.5, scale, bias),
    )


def batch_statistics(draw):
    return Case(
        lambda x: ops.batch_norm(x, *ops.batch_statistics(x)),
        lambda x: (x - x.mean((0, 1, 2))) / np.sqrt(x.var((0, 1, 2)) + 1e-5),
        arrays(draw, image_shape(draw)),
    )


def l2_normalize(draw):
    shape, across = image_shape(draw, channels=draw(st.integers(3, 6))), draw(st.booleans())
    return Case(
        lambda x, scale: ops.l2_normalize(x, scale, across_spatial=across),
        lambda x, scale: scale * x / np.sqrt((x**2).sum((1, 2, 3) if across else 3, keepdims=True) + 1e-10),
        arrays(draw, shape, shape[3:]),
    )


def boxes(draw, count, pairs=1):
    return tuple(
        np.concatenate([b[..., :2] / 2, b[..., :2] / 2 + abs(b[..., 2:]) + 0.5], -1)
        for b in arrays(draw, *[(BATCH, count, 4)] * pairs)
    )


def convert_boxes(draw):
    return Case(
        lambda b: ops.convert_boxes(ops.convert_boxes(b, "xyxy", "xywh"), "xywh", "cxcywh"),
        lambda b: np.concatenate([(b[..., :2] + b[..., 2:]) / 2, b[..., 2:] - b[..., :2]], -1),
        boxes(draw, draw(st.integers(1, 5))),
    )


def box_area(draw):
    return Case(ops.box_area, lambda b: (b[..., 2:] - b[..., :2]).prod(-1), boxes(draw, draw(st.integers(1, 5))))


def clip_boxes(draw):
    return Case(
        ops.clip_boxes,
        lambda b, size: np.clip(b, 0, size[[1, 0, 1, 0]]),
        (*boxes(draw, draw(st.integers(1, 5))), np.array([0.7, 1.1], np.float32)),
    )


def roi_align(draw):
    bins, ratio, aligned = several(draw, 2, 1, 2), draw(st.sampled_from([2, -1])), draw(st.booleans())
    return Case(
        lambda x, b: ops.roi_align(x, b, bins, spatial_scale=2.5, sampling_ratio=ratio, aligned=aligned),
        lambda x, b: oracles.roi_align(x, b, bins, 2.5, ratio, aligned),
        (*arrays(draw, image_shape(draw, 3)), *boxes(draw, 2)),
        2,
    )


def grid_sample(draw):
    shape, aligned = image_shape(draw, 2), draw(st.booleans())
    size = np.array(shape[2:0:-1])

    def oracle(x, grid):
        points = (grid + 1) / 2 * (size - 1) if aligned else (grid + 1) / 2 * size - 0.5
        return np.array([[[oracles.bilinear(x[n], *p[::-1]) for p in row] for row in points[n]] for n in range(BATCH)])

    function = functools.partial(ops.grid_sample, align_corners=aligned)
    return Case(function, oracle, arrays(draw, shape, (BATCH, 2, 3, 2)), 2)


def sigmoid_focal_loss(draw):
    alpha, gamma = draw(st.sampled_from([0.25, None])), draw(st.sampled_from([2.0, 0.5]))
    logits, targets = arrays(draw, *[(BATCH, 3, 5)] * 2)
    return Case(
        lambda *args: ops.sigmoid_focal_loss(*args, alpha=alpha, gamma=gamma),
        lambda *args: oracles.focal_loss(*args, alpha, gamma),
        (logits, 0.4 + 0.39 * np.tanh(targets)),
        2,
    )


def box_iou(draw):
    # CIoU holds its weight constant, which finite differences cannot see: test_boxes.py covers it.
    kind = draw(st.sampled_from(["giou", "diou", "iou"]))
    oracle = np.vectorize(lambda a, b: oracles.overlap(a, b, kind), signature="(4),(4)->()")
    return Case(lambda a, b: ops.box_iou(a, b, kind=kind), oracle, boxes(draw, draw(st.integers(1, 5)), 2), 2)


def nms(draw):
    count, classes = draw(st.integers(3, 9)), draw(st.integers(1, 3))
    exponent = draw(st.sampled_from([None, 0.6]))

    def function(boxes, scores):
        kept = ops.nms(boxes, scores, max_detections=5, iou_threshold=0.2, distance_exponent=exponent)
        return jnp.concatenate([kept.boxes, kept.scores[..., None]], -1)

    def oracle(boxes, scores):
        out = np.zeros((len(boxes), 5, 5))
        for n in range(len(boxes)):
            for row, (i, k) in enumerate(oracles.nms(boxes[n], scores[n], 0.25, 0.2, exponent)[:5]):
                out[n, row] = *boxes[n, i], scores[n, i, k]
        return out

    return Case(function, oracle, (*boxes(draw, count), *arrays(draw, (BATCH, count, classes))), 2)


def decoding(draw, decode, oracle):
    anchors = np.array([(3.0, 1.0), (0.5, 2.0)][: draw(st.integers(1, 2))], np.float32)
    raw = arrays(draw, image_shape(draw, channels=len(anchors) * draw(st.integers(6, 8))))
    return Case(lambda raw: jnp.concatenate(decode(raw, anchors), -1), lambda raw: oracle(raw, anchors), raw)


def decode_yolo(draw):
    return decoding(
        draw,
        lambda raw, anchors: ops.decode_yolo(raw, anchors, (16, 24), scale_x_y=1.2),
        lambda raw, anchors: oracles.decode(raw, anchors, (16, 24), 1.2),
    )


def decode_region(draw):
    return decoding(draw, ops.decode_region, lambda raw, a: oracles.decode(raw, a, raw.shape[1:3], softmax=True))


def distances_to_boxes(draw):
    count = draw(st.integers(1, 5))
    return Case(
        ops.distances_to_boxes,
        lambda d, p: np.concatenate([p - d[..., :2], p + d[..., 2:]], -1),
        arrays(draw, (BATCH, count, 4), (count, 2)),
    )


def boxes_to_distances(draw):
    count = draw(st.integers(1, 5))
    return Case(
        ops.boxes_to_distances,
        lambda b, p: np.concatenate([p - b[..., :2], b[..., 2:] - p], -1),
        arrays(draw, (BATCH, count, 4), (count, 2)),
    )


def mean_bins(logits):
    sides = [np.exp(side) for side in np.split(logits, 4, -1)]
    means = [side @ np.arange(side.shape[-1]) / side.sum(-1) for side in sides]
    return np.stack(means, -1) if logits.shape[-1] > 4 else logits


def decode_distribution(draw):
    return Case(ops.decode_distribution, mean_bins, arrays(draw, (BATCH, 3, 4 * draw(st.integers(1, 5)))))


def decode_anchor_free(draw):
    height, width = draw(st.integers(3, 6)), draw(st.integers(7, 9))
    cells = np.array(
        [(x + s / 2, y + s / 2, s) for s in (3, 6) for y in range(0, height, s) for x in range(0, width, s)]
    )

    def oracle(box_logits, class_logits):
        reach = mean_bins(box_logits) * cells[:, 2:]
        corners = [(cells[:, :2] - reach[..., :2]) / (width, height), (cells[:, :2] + reach[..., 2:]) / (width, height)]
        return np.concatenate([*corners, 1 / (1 + np.exp(-class_logits))], -1)

    return Case(
        lambda *logits: jnp.concatenate(ops.decode_anchor_free(*logits, (height, width), strides=(3, 6)), -1),
        oracle,
        arrays(draw, (BATCH, len(cells), 4 * draw(st.integers(1, 3))), (BATCH, len(cells), 2)),
        2,
    )


def top_detections(draw):
    count, classes = draw(st.integers(1, 9)), draw(st.integers(1, 3))

    def function(boxes, scores):
        kept = ops.top_detections(boxes, scores, max_detections=5, score_threshold=-0.5)
        return jnp.concatenate([kept.boxes, kept.scores[..., None], kept.class_id[..., None].astype("f4")], -1)

    def oracle(boxes, scores):
        out = np.tile([0.0, 0, 0, 0, 0, -1], (len(boxes), 5, 1))
        for n in range(len(boxes)):
            pairs = sorted(np.argwhere(scores[n] > -0.5).tolist(), key=lambda pair: -scores[n, *pair])
            for row, (i, k) in enumerate(pairs[:5]):
                out[n, row] = *boxes[n, i], scores[n, i, k], k
        return out

    return Case(function, oracle, (*boxes(draw, count), *arrays(draw, (BATCH, count, classes))), 2)


def rotated_boxes(draw, count, pairs=1):
    return tuple(
        np.concatenate([b[..., :2] * 2, abs(b[..., 2:4]) * 6 + 4, b[..., 4:] * 2], -1)
        for b in arrays(draw, *[(BATCH, count, 5)] * pairs)
    )


def corners_of(boxes):
    corners = np.apply_along_axis(oracles.rotated_corners, -1, boxes)[..., [0, 3, 2, 1]]
    return np.stack([corners.real, corners.imag], -1)


def rotated_to_corners(draw):
    return Case(ops.rotated_to_corners, corners_of, rotated_boxes(draw, 3))


def rotated_bounds(draw):
    return Case(
        ops.rotated_bounds,
        lambda b: np.concatenate([corners_of(b).min(-2), corners_of(b).max(-2)], -1),
        rotated_boxes(draw, 3),
    )


def corners_to_rotated(draw):
    def fit(corners):
        points, fits = corners[:, 0].astype(float) + 1j * corners[:, 1], []
        for first, second in itertools.combinations(points, 2):
            for angle in np.angle(second - first) + np.arange(-4, 5) * np.pi / 2:
                turned = points * np.exp(-1j * angle)
                low, high = (complex(end(turned.real), end(turned.imag)) for end in (min, max))
                centre, size = (low + high) / 2 * np.exp(1j * angle), high - low
                if size.real >= size.imag and -np.pi / 4 <= angle < 3 * np.pi / 4:
                    fits.append((size.real * size.imag, centre.real, centre.imag, size.real, size.imag, angle))
        return next(each[1:] for each in fits if each[0] < min(fits)[0] * 1.00001)

    corners = corners_of(*rotated_boxes(draw, 2)).astype(np.float32) + arrays(draw, (BATCH, 2, 4, 2))[0] / 4
    return Case(ops.corners_to_rotated, lambda c: np.array([list(map(fit, each)) for each in c]), (corners,))


def rotated_box_iou(draw):
    oracle = np.vectorize(oracles.rotated_iou, signature="(5),(5)->()")
    return Case(
        lambda a, b: ops.rotated_box_iou(a[:, :, None], b[:, None]),
        lambda a, b: oracle(a[:, :, None], b[:, None]),
        rotated_boxes(draw, 3, 2),
        2,
    )


def probabilistic_iou(draw):
    oracle = np.vectorize(oracles.probabilistic_iou, signature="(5),(5)->()")
    return Case(ops.probabilistic_iou, oracle, rotated_boxes(draw, 3, 2), 2)


def rotated_nms(draw):
    def function(boxes, scores):
        kept = ops.rotated_nms(boxes, scores, max_detections=5, iou_threshold=0.3)
        return jnp.concatenate([kept.boxes, kept.scores[..., None]], -1)

    def oracle(boxes, scores):
        out = np.zeros((len(boxes), 5, 6))
        for n in range(len(boxes)):
            kept = []
            for i, k in sorted(np.argwhere(scores[n] > 0.25).tolist(), key=lambda pair: -scores[n, *pair]):
                if all(oracles.rotated_iou(boxes[n, i], boxes[n, j]) <= 0.3 for j, other in kept if other == k):
                    kept.append((i, k))
            for row, (i, k) in enumerate(kept[:5]):
                out[n, row] = *boxes[n, i], scores[n, i, k]
        return out

    return Case(function, oracle, (*rotated_boxes(draw, 8), *arrays(draw, (BATCH, 8, 2))), 2)


SIZE, STRIDES = (6, 12), (3, 6)
CELLS = np.array([(x / s, y / s, s) for s in STRIDES for y in range(0, SIZE[0], s) for x in range(0, SIZE[1], s)])
sigmoid = oracles.ACTIVATIONS["logistic"]


def decode_angles(draw):
    return Case(ops.decode_angles, lambda v: sigmoid(v) * np.pi - np.pi / 4, arrays(draw, (BATCH, 3)))


def decode_rotated(draw):
    def oracle(box_logits, class_logits, angles):
        left, top, right, bottom = np.moveaxis(mean_bins(box_logits) * CELLS[:, 2:], -1, 0)
        centres = (CELLS[:, :2] + 0.5) @ (1, 1j) * CELLS[:, 2] + (right - left + 1j * (bottom - top)) / 2 * np.exp(
            1j * angles
        )
        return np.dstack([centres.real, centres.imag, left + right, top + bottom, angles, sigmoid(class_logits)])

    return Case(
        lambda *logits: jnp.concatenate(ops.decode_rotated(*logits, SIZE, strides=STRIDES), -1),
        oracle,
        arrays(draw, (BATCH, len(CELLS), 4 * draw(st.integers(1, 3))), (BATCH, len(CELLS), 2), (BATCH, len(CELLS))),
        3,
    )


def points_in_pixels(logits, rule):
    offsets = 2 * logits[..., :2] if rule == "yolov8" else logits[..., :2] + 0.5
    return (offsets + CELLS[:, None, :2]) * CELLS[:, None, 2:]


def decode_keypoints(draw):
    def function(logits):
        both = [ops.decode_keypoints(logits, SIZE, strides=STRIDES, rule=rule) for rule in ("yolov8", "yolo26")]
        return jnp.concatenate(both, -1)

    def oracle(logits):
        first, second = (points_in_pixels(logits, rule) / SIZE[::-1] for rule in ("yolov8", "yolo26"))
        return np.concatenate([first, sigmoid(logits[..., 2:]), second, sigmoid(logits[..., 2:])], -1)

    return Case(function, oracle, arrays(draw, (BATCH, len(CELLS), 3, draw(st.integers(2, 3)))))


SIGMAS = np.float32([0.3, 0.5, 0.9])


def keypoint_similarity(draw):
    oracle = np.vectorize(oracles.keypoint_similarity, signature="(p,2),(p,3),(),(p)->()")
    predicted, truths, areas = arrays(draw, (BATCH, 2, 1, 3, 2), (BATCH, 1, 5, 3, 3), (BATCH, 1, 5))
    return Case(
        functools.partial(ops.keypoint_similarity, sigmas=SIGMAS),
        lambda *args: oracle(*args, SIGMAS),
        (predicted, truths, abs(areas) + 1),
        3,
    )


def assigned_truths(draw, cells):
    """Boxes in fractions, [N, 2, 4], and for each cell one of them or -1."""
    generator = np.random.default_rng(draw(st.integers(0, 1 << 20)))
    fractions = generator.uniform([0, 0, 0.6, 0.6], [0.4, 0.4, 1, 1], (BATCH, 2, 4)).astype(np.float32)
    return fractions, generator.integers(-1, 2, (BATCH, cells), np.int32)


def keypoint_loss(draw):
    (fractions, assigned), rule = assigned_truths(draw, len(CELLS)), draw(st.sampled_from(["yolo26", "yolov8"]))
    logits, truths = arrays(draw, (BATCH, len(CELLS), 3, 3), (BATCH, 2, 3, 3))
    truths[..., :2] = sigmoid(truths[..., :2])

    def oracle(logits):
        points, terms = points_in_pixels(logits, rule), []
        for n, k in np.argwhere(assigned >= 0):
            truth, box = truths[n, assigned[n, k]] * (*SIZE[::-1], 1), fractions[n, assigned[n, k]]
            labelled, area = truth[:, 2] > 0, (box[2:] - box[:2]).prod() * np.prod(SIZE)
            miss = labelled.any() - oracles.keypoint_similarity(points[n, k], truth, area, SIGMAS)
            terms.append(12 * miss + np.logaddexp(0, np.where(labelled, -1, 1) * logits[n, k, :, 2]).mean())
        return np.mean(terms)

    options = {"sigmas": SIGMAS, "strides": STRIDES, "rule": rule}
    return Case(lambda v: sum(ops.keypoint_loss(v, truths, fractions, assigned, SIZE, **options)), oracle, (logits,))


def crop_of(box, height, width):
    x1, y1, x2, y2 = np.ceil(box * (width, height, width, height)).astype(int).clip(0)
    return slice(y1, y2), slice(x1, x2)


def mask_loss(draw):
    fractions, assigned = assigned_truths(draw, 37)  # The loss takes them in several groups.
    coefficients, prototypes, masks = arrays(draw, (BATCH, 37, 2), (BATCH, 4, 6, 2), (BATCH, 2, 4, 6))

    def oracle(coefficients, prototypes):
        terms = []
        for n, k in np.argwhere(assigned >= 0):
            box, signs = fractions[n, assigned[n, k]], np.sign(masks[n, assigned[n, k]])
            errors = np.logaddexp(0, -signs * (prototypes[n] @ coefficients[n, k]))
            terms.append(errors[crop_of(box, 4, 6)].sum() / (box[2:] - box[:2]).prod() / 24)
        return 7.5 * np.mean(terms)

    return Case(
        lambda *args: ops.mask_loss(*args, masks > 0, fractions, assigned), oracle, (coefficients, prototypes), 2
    )


def assemble_masks(draw):
    size = draw(st.sampled_from([(9, 14), (3, 5)]))

    def oracle(coefficients, prototypes, boxes):
        out = np.zeros((BATCH, 2, *size))
        for n, d in np.ndindex(BATCH, 2):
            logits = oracles.resize((prototypes[n] @ coefficients[n, d])[None, ..., None], size, "bilinear")[0, ..., 0]
            out[n, d, *crop_of(boxes[n, d], *size)] = logits[crop_of(boxes[n, d], *size)] > 0
        return out

    arguments = *arrays(draw, (BATCH, 2, 3), (BATCH, 3, 5, 3)), assigned_truths(draw, 1)[0]
    return Case(lambda *args: ops.assemble_masks(*args, size).astype("f4"), oracle, arguments, 3)


def mask_iou(draw):
    masks = tuple(sigmoid(each * 3) for each in arrays(draw, (BATCH, 2, 1, 3, 5), (BATCH, 1, 3, 3, 5)))
    return Case(ops.mask_iou, lambda a, b: (a * b).sum((3, 4)) / (a + b - a * b).sum((3, 4)), masks, 2)


def deformable_attention(draw):
    def oracle(locations, weights, *maps):
        out = np.zeros((*weights.shape[:3], 3))
        for n, q, head, level, p in np.ndindex(*weights.shape):
            image = maps[level][n, :, :, head]
            y, x = locations[n, q, head, level, p, ::-1] * image.shape[:2] - 0.5
            out[n, q, head] += weights[n, q, head, level, p] * oracles.bilinear(image, y, x)
        return out.reshape(BATCH, 3, -1)

    locations, *others = arrays(
        draw, (BATCH, 3, 2, 2, 2, 2), (BATCH, 3, 2, 2, 2), (BATCH, 3, 5, 2, 3), (BATCH, 2, 3, 2, 3)
    )
    return Case(lambda at, w, *maps: ops.deformable_attention(maps, at, w), oracle, (0.5 + locations / 3, *others), 4)


def select_queries(draw):
    def oracle(logits, features):
        return np.array(
            [np.hstack(rows)[np.argsort(-rows[0].max(1))[:3]] for rows in zip(logits, features, strict=True)]
        )

    arguments = arrays(draw, (BATCH, 7, 2), (BATCH, 7, 5))
    return Case(lambda *args: jnp.concatenate(ops.select_queries(*args, count=3), -1), oracle, arguments, 2)


def varifocal(logits, targets, positive, weighed_logits):
    entropy = targets * np.logaddexp(0, -logits) + (1 - targets) * np.logaddexp(0, logits)
    return np.where(positive, targets, 0.75 * sigmoid(weighed_logits) ** 2) * entropy


def varifocal_loss(draw):
    logits, targets = arrays(draw, *[(BATCH, 3, 5)] * 2)
    return Case(
        ops.varifocal_loss,
        lambda v, t: varifocal(v, t, t > 0, v),
        (logits, np.tanh(targets).clip(0)),
        2,
        lambda v, t: varifocal(v, t, targets > 0, logits),
    )


def set_loss(draw):
    truths, labels = assigned_truths(draw, 2)
    shifts, logits = arrays(draw, (BATCH, 3, 4), (BATCH, 3, 2))
    arguments = np.float32([0.2, 0.2, 0.8, 0.8]) + np.tanh(shifts) / 4, logits

    def box_terms(a, b):
        errors = (a - b) @ [[0.5, 0, -1, 0], [0, 0.5, 0, -1], [0.5, 0, 1, 0], [0, 0.5, 0, 1]]
        return 5 * abs(errors).sum() + 2 * (1 - oracles.overlap(a, b, "giou"))

    def oracle(boxes, logits, held_boxes, held_logits):
        total, targets, positive = 0, np.zeros(logits.shape), np.zeros(logits.shape, bool)
        gains = oracles.focal_loss(held_logits, 1, 0.25, 2) - oracles.focal_loss(held_logits, 0, 0.25, 2)
        for n, real in enumerate(labels >= 0):
            wanted, classes = truths[n, real], labels[n, real]
            costs = np.array([[box_terms(a, b) for b in wanted] for a in held_boxes[n]]) + 2 * gains[n][:, classes]
            for q, t in zip(*linear_sum_assignment(costs), strict=True):
                total += box_terms(boxes[n, q], wanted[t])
                targets[n, q, classes[t]], positive[n, q, classes[t]] = oracles.overlap(held_boxes[n, q], wanted[t]), 1
        return (total + varifocal(logits, targets, positive, held_logits).sum()) / max((labels >= 0).sum(), 1)

    return Case(
        lambda *args: sum(ops.set_loss(*args, truths, labels)),
        lambda *args: oracle(*args, *args),
        arguments,
        2,
        lambda *args: oracle(*args, *arguments),
    )
