"""The ops again, as plain NumPy loops in float64. Nothing here comes from jdl."""

import itertools
import math

import numpy as np

ACTIVATIONS = {
    "linear": lambda x: x,
    "leaky": lambda x: np.maximum(x, 0.1 * x),
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "logistic": lambda x: 0.5 + 0.5 * np.tanh(x / 2),
    "swish": lambda x: x * (0.5 + 0.5 * np.tanh(x / 2)),
    "mish": lambda x: x * np.tanh(np.logaddexp(0, x)),
    "relie": lambda x: np.where(x > 0, x, 0.01 * x),
    "hard_swish": lambda x: x * np.clip(x + 3, 0, 6) / 6,
    "hard_sigmoid": lambda x: np.clip(x + 3, 0, 6) / 6,
    "tanh": np.tanh,
    "elu": lambda x: np.where(x > 0, x, np.exp(np.minimum(x, 0)) - 1),
}


def conv(x, kernel, bias=None, strides=1, padding=0, dilation=1, groups=1, activation="linear"):
    rank, window = x.ndim - 2, kernel.shape[:-2]
    strides, dilation = (np.broadcast_to(each, rank) for each in (strides, dilation))
    x = np.pad(np.asarray(x, float), [(0, 0), *np.broadcast_to(padding, (rank, 2)), (0, 0)])
    starts = [range(0, x.shape[1 + i] - (window[i] - 1) * dilation[i], strides[i]) for i in range(rank)]
    out = np.zeros((len(x), *map(len, starts), kernel.shape[-1]))
    inputs, filters = kernel.shape[-2], kernel.shape[-1] // groups
    for tap, group in itertools.product(np.ndindex(*window), range(groups)):
        cells = np.ix_(*(np.array(starts[i]) + tap[i] * dilation[i] for i in range(rank)))
        these = slice(group * filters, (group + 1) * filters)
        out[..., these] += x[:, *cells, group * inputs : (group + 1) * inputs] @ kernel[tap][:, these]
    return ACTIVATIONS[activation](out if bias is None else out + bias)


def conv_gradients(x, kernel, cotangent, strides, padding, dilation, groups):
    """For the input and for the kernel, in two dimensions."""
    padded, kernel = np.pad(np.asarray(x, float), [(0, 0), *padding, (0, 0)]), np.asarray(kernel, float)
    of_x, of_kernel = np.zeros_like(padded), np.zeros_like(kernel)
    inputs, filters = kernel.shape[2], kernel.shape[3] // groups
    for i, j, group in np.ndindex(*kernel.shape[:2], groups):
        rows, columns = (np.arange(cotangent.shape[1 + a]) * strides[a] + (i, j)[a] * dilation[a] for a in (0, 1))
        cells = (slice(None), *np.ix_(rows, columns), slice(group * inputs, (group + 1) * inputs))
        these = slice(group * filters, (group + 1) * filters)
        of_x[cells] += cotangent[..., these] @ kernel[i, j, :, these].T
        of_kernel[i, j, :, these] = np.tensordot(padded[cells], cotangent[..., these], ((0, 1, 2), (0, 1, 2)))
    (top, _), (left, _) = padding
    return of_x[:, top : top + x.shape[1], left : left + x.shape[2]], of_kernel


def pool(x, reduce, window, strides, padding, ceil_mode=False):
    starts = []
    for size, extent, stride, (before, after) in zip(x.shape[1:3], window, strides, padding, strict=True):
        count = (math.ceil if ceil_mode else math.floor)((size + before + after - extent) / stride) + 1
        starts.append([at for at in range(-before, count * stride - before, stride) if at < size])
    out = np.zeros((len(x), *map(len, starts), x.shape[3]))
    for (i, top), (j, left) in itertools.product(*map(enumerate, starts)):
        out[:, i, j] = reduce(x[:, max(top, 0) : top + window[0], max(left, 0) : left + window[1]], (1, 2))
    return out


def reorg(x, stride, layout):
    """Darknet's index routine: [reorg] hands it the input's dimensions, and [reorg3d] the output's."""
    n, h, w, c = x.shape
    shape = (c * stride**2, h // stride, w // stride)
    depth, rows, columns = (c, h, w) if layout == "reorg" else shape
    planes = depth // stride**2
    flat, out = x.transpose(0, 3, 1, 2).reshape(n, -1), np.empty((n, h * w * c), x.dtype)
    for target, (k, j, i) in enumerate(np.ndindex(depth, rows, columns)):
        down, across = divmod(k // planes, stride)
        row = (k % planes * rows + j) * stride + down
        out[:, target] = flat[:, row * columns * stride + i * stride + across]
    return out.reshape(n, *shape).transpose(0, 2, 3, 1)


def inverse_reorg(y, stride, layout):
    n, h, w, c = y.shape
    x = np.empty((n, h * stride, w * stride, c // stride**2), y.dtype)
    x.flat[reorg(np.arange(x.size).reshape(x.shape), stride, layout).ravel()] = y.ravel()
    return x


def overlap(a, b, kind="iou", alpha=None):
    """One pair of proper boxes. `alpha` replaces CIoU's weight."""
    (aw, ah), (bw, bh) = a[2:] - a[:2], b[2:] - b[:2]
    shared = max(min(a[2], b[2]) - max(a[0], b[0]), 0) * max(min(a[3], b[3]) - max(a[1], b[1]), 0)
    union = aw * ah + bw * bh - shared
    width, height = max(a[2], b[2]) - min(a[0], b[0]), max(a[3], b[3]) - min(a[1], b[1])
    iou = shared / union
    distance = math.dist((a[:2] + a[2:]) / 2, (b[:2] + b[2:]) / 2) ** 2 / (width**2 + height**2)
    v = 4 / math.pi**2 * (math.atan(aw / ah) - math.atan(bw / bh)) ** 2
    weight = v / (1 - iou + v + 1e-30) if alpha is None else alpha
    return {
        "iou": iou,
        "giou": iou - 1 + union / (width * height),
        "diou": iou - distance,
        "ciou": iou - distance - weight * v,
        "distance": distance,
        "alpha": weight,
    }[kind]


def nms(boxes, scores, least, threshold, exponent=None):
    """Returns (box, class) pairs, best first."""
    kept = []
    for _, k, i in sorted((-scores[i, k], k, i) for i, k in np.ndindex(*scores.shape) if scores[i, k] > least):
        rivals = [boxes[j] for j, other in kept if other == k]
        penalties = [overlap(boxes[i], b, "distance") ** exponent if exponent else 0 for b in rivals]
        if all(overlap(boxes[i], b) - p <= threshold for b, p in zip(rivals, penalties, strict=True)):
            kept.append((i, k))
    return kept


def decode(raw, anchors, unit, scale=1.0, softmax=False):
    """[N, K, 4 + classes]: corners, then scores. `unit` is the input's size in the anchors' unit."""
    sigmoid, rows = ACTIVATIONS["logistic"], []
    entries = raw.reshape(*raw.shape[:3], len(anchors), -1)
    for n, y, x, a in np.ndindex(*entries.shape[:4]):
        e = entries[n, y, x, a]
        centre = (sigmoid(e[:2]) * scale - (scale - 1) / 2 + (x, y)) / (raw.shape[2], raw.shape[1])
        half = np.exp(e[2:4]) * anchors[a] / unit[::-1] / 2
        classes = np.exp(e[5:]) / np.exp(e[5:]).sum() if softmax else sigmoid(e[5:])
        rows.append([*(centre - half), *(centre + half), *(sigmoid(e[4]) * classes)])
    return np.reshape(rows, (len(raw), -1, len(rows[0])))


def conv_transpose(x, kernel, bias, strides, padding, output_padding, dilation, groups, activation="linear"):
    size = [(x.shape[1 + a] - 1) * strides[a] + (kernel.shape[a] - 1) * dilation[a] + 1 for a in (0, 1)]
    out = np.zeros((len(x), *np.add(size, output_padding), kernel.shape[3]))
    inputs, filters = kernel.shape[2], kernel.shape[3] // groups
    for i, j, group in np.ndindex(*kernel.shape[:2], groups):
        rows, columns = (np.arange(x.shape[1 + a]) * strides[a] + (i, j)[a] * dilation[a] for a in (0, 1))
        these = slice(group * filters, (group + 1) * filters)
        pixels = np.asarray(x, float)[..., group * inputs : (group + 1) * inputs]
        out[:, *np.ix_(rows, columns), these] += pixels @ kernel[i, j, :, these]
    (top, bottom), (left, right) = padding
    return ACTIVATIONS[activation](out[:, top : out.shape[1] - bottom, left : out.shape[2] - right] + bias)


def bilinear(image, y, x):
    """One point of an image [H, W, C] that is surrounded by zeros."""
    value = np.zeros(image.shape[2])
    for row, column in itertools.product(*((math.floor(at), math.floor(at) + 1) for at in (y, x))):
        if 0 <= row < image.shape[0] and 0 <= column < image.shape[1]:
            value += (1 - abs(y - row)) * (1 - abs(x - column)) * image[row, column].astype(float)
    return value


def resize(x, size, method):
    """PyTorch's rule, in exact arithmetic."""
    out = np.zeros((len(x), *size, x.shape[3]))
    for n, *pixel in np.ndindex(*out.shape[:3]):
        axes = list(zip(pixel, x.shape[1:3], size, strict=True))
        if method == "nearest":
            out[n, *pixel] = x[n, *(i * old // new for i, old, new in axes)]
        else:
            out[n, *pixel] = bilinear(x[n], *(np.clip((i + 0.5) * old / new - 0.5, 0, old - 1) for i, old, new in axes))
    return out


def roi_align(x, boxes, bins, scale, ratio, aligned):
    out = np.zeros((*boxes.shape[:2], *bins, x.shape[3]))
    extent = np.array(x.shape[1:3])
    for n, k, *cell in np.ndindex(*out.shape[:4]):
        start, end = boxes[n, k].astype(float).reshape(2, 2)[:, ::-1] * scale - 0.5 * aligned
        size = (end - start if aligned else np.maximum(end - start, 1)) / bins
        counts = [ratio if ratio > 0 else max(math.ceil(each), 0) for each in size]
        for sample in np.ndindex(*counts):
            point = start + size * (cell + (np.array(sample) + 0.5) / counts)
            if (point >= -1).all() and (point <= extent).all():
                out[n, k, *cell] += bilinear(x[n], *np.clip(point, 0, extent - 1)) / math.prod(counts)
    return out


def deform_conv(x, offset, mask, kernel, bias, strides, padding, dilation, groups):
    window = kernel.shape[:2]
    offset = offset.astype(float).reshape(*offset.shape[:3], -1, *window, 2)
    mask = mask.reshape(offset.shape[:-1])
    parts = np.split(x, offset.shape[3], 3)
    out = np.zeros((*offset.shape[:3], kernel.shape[3]))
    for n, i, j, a, b in np.ndindex(*offset.shape[:3], *window):
        point = np.multiply((i, j), strides) + np.multiply((a, b), dilation) - np.array(padding)[:, 0]
        moved = zip(parts, offset[n, i, j, :, a, b], mask[n, i, j, :, a, b], strict=True)
        pixel = np.concatenate([bilinear(part[n], *(point + shift)) * factor for part, shift, factor in moved])
        pairs = zip(np.split(pixel, groups), np.split(kernel[a, b], groups, 1), strict=True)
        out[n, i, j] += np.concatenate([channels @ weights for channels, weights in pairs])
    return out + bias


def focal_loss(logits, targets, alpha, gamma):
    p = 1 / (1 + np.exp(-np.asarray(logits, float)))
    entropy = -targets * np.log(p) - (1 - targets) * np.log(1 - p)
    weight = 1 if alpha is None else alpha * targets + (1 - alpha) * (1 - targets)
    return weight * (1 - p * targets - (1 - p) * (1 - targets)) ** gamma * entropy


def rotated_corners(box):
    """One box's corners as complex numbers, counter-clockwise when y points up."""
    x, y, width, height, angle = map(float, box)
    return complex(x, y) + (np.array([1, -1, -1, 1]) * width + np.array([1j, 1j, -1j, -1j]) * height) / 2 * np.exp(
        1j * angle
    )


def rotated_iou(a, b):
    """One pair, by Sutherland and Hodgman's clipping."""
    polygon, window = list(rotated_corners(a)), rotated_corners(b)
    for start, end in zip(window, np.roll(window, -1), strict=True):
        kept = []
        for p, q in zip(polygon, polygon[1:] + polygon[:1], strict=True):
            p_side, q_side = ((p - start) / (end - start)).imag, ((q - start) / (end - start)).imag
            kept += [p] * int(p_side >= 0)
            kept += [p + (q - p) * p_side / (p_side - q_side)] if p_side * q_side < 0 else []
        polygon = kept
    shared = (np.conj(polygon) * np.roll(polygon, -1)).imag.sum() / 2
    return shared / (a[2] * a[3] + b[2] * b[3] - shared)


def probabilistic_iou(a, b):
    """One pair, from the Bhattacharyya distance of two Gaussians."""
    covariances = []
    for box in (a.astype(float), b.astype(float)):
        turn = np.array([[np.cos(box[4]), -np.sin(box[4])], [np.sin(box[4]), np.cos(box[4])]])
        covariances.append(turn @ np.diag(box[2:4] ** 2 / 12) @ turn.T)
    mean, shift = sum(covariances) / 2, (a - b)[:2]
    spread = np.linalg.det(mean) / np.sqrt(np.linalg.det(covariances).prod())
    return 1 - np.sqrt(1 - np.exp(-shift @ np.linalg.solve(mean, shift) / 8 - np.log(spread) / 2))


def keypoint_similarity(predicted, truth, area, sigmas):
    """One pair of objects, [P, 2] and [P, 3]."""
    each = np.exp(-((predicted - truth[:, :2]) ** 2).sum(1) / (2 * area * (2 * sigmas) ** 2))
    return each[truth[:, 2] > 0].mean() if (truth[:, 2] > 0).any() else 0.0
