"""jdl's YOLOv8 and the task-aligned loss in PyTorch: eager and channels last, with the same weights."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from flax import nnx
from torch import Tensor
from torch.nn import functional
from with_torch import Torch

import jdl
from jdl import nn


def step(model: jdl.yolo.YOLOv8, x: np.ndarray, boxes: np.ndarray, labels: np.ndarray) -> Callable[[], list[float]]:
    """Returns a function that gives the loss and the norm of its gradient."""
    peer = Torch("cpu", "float32")
    network = _Network(model, peer)
    images = peer.tensor(x)
    points, strides = map(torch.from_numpy, jdl.ops.grid_points(x.shape[1:3]))
    truths = torch.from_numpy(boxes * np.array(x.shape[2:0:-1] * 2, np.float32))

    def run() -> list[float]:
        box_logits, class_logits = network(images)
        loss = _loss(box_logits, class_logits, truths, torch.from_numpy(labels).long(), points, strides[:, None])
        norm = torch.stack([gradient.norm() for gradient in torch.autograd.grad(loss, network.learned)]).norm()
        return [loss.item(), norm.item()]

    return run


class _Network:
    def __init__(self, model: jdl.yolo.YOLOv8, peer: Torch) -> None:
        self._model = model
        self._weights: dict[int, list[Tensor]] = {}
        for _, block in nnx.iter_graph(model):
            if isinstance(block, nn.ConvBlock):
                vectors: list[Any] = [block.bias] if block.norm is None else [block.norm.scale, block.norm.bias]
                kernel = peer.tensor(block.kernel[...], (3, 2, 0, 1))
                self._weights[id(block)] = [kernel, *(peer.tensor(vector[...], (0,)) for vector in vectors)]
        self.learned = [tensor.requires_grad_() for tensors in self._weights.values() for tensor in tensors]

    def __call__(self, x: Tensor) -> list[Tensor]:
        backbone, neck, head = self._model.backbone, self._model.neck, self._model.head
        results = [x := self._run(layer, x) for layer in backbone.layers]
        fine, middle, coarse = (results[index] for index in (*backbone.taps, -1))
        up = functools.partial(functional.interpolate, scale_factor=2)
        middle = self._run(neck.top_down[1], torch.cat([up(coarse), middle], 1))
        maps = [self._run(neck.top_down[0], torch.cat([up(middle), fine], 1))]
        for down, block, other in zip(neck.downsamples, neck.bottom_up, (middle, coarse), strict=True):
            maps.append(self._run(block, torch.cat([self._run(down, maps[-1]), other], 1)))
        return [
            torch.cat(
                [self._run(*pair).permute(0, 2, 3, 1).flatten(1, 2) for pair in zip(layers, maps, strict=True)], 1
            )
            for layers in (head.box_layers, head.class_layers)
        ]

    def _run(self, module: Any, x: Tensor) -> Tensor:
        match module:
            case nn.ConvBlock():
                kernel, *vectors = self._weights[id(module)]
                if module.norm is None:
                    return functional.conv2d(x, kernel, vectors[0])
                z = functional.conv2d(x, kernel, None, module.strides, kernel.shape[2] // 2)
                z = functional.batch_norm(z, None, None, vectors[0], vectors[1], True, eps=module.norm.epsilon)
                return functional.silu(z, inplace=True)
            case nn.Bottleneck():
                y = self._run(module.expand, self._run(module.reduce, x))
                return x + y if module.shortcut else y
            case nn.C2f():
                parts = list(self._run(module.enter, x).chunk(2, 1))
                for block in module.blocks:
                    parts.append(self._run(block, parts[-1]))
                return self._run(module.join, torch.cat(parts, 1))
            case nn.SPPF():
                parts = [self._run(module.reduce, x)]
                for _ in range(3):
                    parts.append(functional.max_pool2d(parts[-1], module.window, 1, module.window // 2))
                return self._run(module.join, torch.cat(parts, 1))
        return functools.reduce(lambda x, layer: self._run(layer, x), module.layers, x)


def _loss(
    box_logits: Tensor, class_logits: Tensor, boxes: Tensor, labels: Tensor, points: Tensor, strides: Tensor
) -> Tensor:
    sides = box_logits.unflatten(2, (4, -1))
    bins = sides.shape[3]
    distances = sides.softmax(3) @ torch.arange(bins, dtype=sides.dtype) * strides
    predicted = torch.cat([points - distances[..., :2], points + distances[..., 2:]], 2)
    truth, weights = _assign(predicted.detach(), class_logits.detach(), boxes, labels, points)

    image, cell = torch.nonzero(weights, as_tuple=True)
    weight = weights[image, cell]
    wanted = boxes[image, truth[image, cell]]
    targets = torch.zeros_like(class_logits).index_put_((image, cell, labels[image, truth[image, cell]]), weight)
    reach = torch.cat([points[cell] - wanted[:, :2], wanted[:, 2:] - points[cell]], 1) / strides[cell]
    shares = (1 - (reach.clamp(0, bins - 1.01)[..., None] - torch.arange(bins)).abs()).clamp(min=0)
    box = weight @ (1 - _ciou(predicted[image, cell].unbind(-1), wanted.unbind(-1)))
    classes = functional.binary_cross_entropy_with_logits(class_logits, targets, reduction="sum")
    distribution = weight @ -(shares * sides[image, cell].log_softmax(2)).sum(2).mean(1)
    return (7.5 * box + 0.5 * classes + 1.5 * distribution) / weight.sum().clamp(min=1)


def _assign(predicted: Tensor, logits: Tensor, boxes: Tensor, labels: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each cell's truth and weight. Its matrices are [N, T, K]."""
    centres = (boxes[..., :2] + boxes[..., 2:])[:, :, None] / 2
    halves = (boxes[..., 2:] - boxes[..., :2]).clamp(min=16)[:, :, None] / 2
    inside = ((points - centres).abs() < halves).all(3) & (labels >= 0)[..., None]
    overlap = torch.where(inside, _ciou(boxes[:, :, None].unbind(-1), predicted[:, None].unbind(-1)), 0).clamp(min=0)
    scores = logits.transpose(1, 2)[torch.arange(len(labels))[:, None], labels].sigmoid()
    metric = scores.sqrt() * overlap**6
    taken = torch.zeros_like(inside).scatter_(2, metric.topk(10).indices, True) & (overlap > 0)
    truth = torch.where(taken.sum(1) > 1, overlap.argmax(1), taken.byte().argmax(1))
    owned = taken.any(1, keepdim=True) & (truth[:, None] == torch.arange(labels.shape[1])[:, None])
    metric = metric * owned
    return truth, (metric * (overlap * owned).amax(2, True) / (metric.amax(2, True) + 1e-9)).amax(1)


def _ciou(a: Sequence[Tensor], b: Sequence[Tensor]) -> Tensor:
    sizes = [(box[2] - box[0], box[3] - box[1]) for box in (a, b)]
    across, down = ((torch.minimum(a[i + 2], b[i + 2]) - torch.maximum(a[i], b[i])).clamp(min=0) for i in range(2))
    iou = across * down / (sum(width * height for width, height in sizes) - across * down)
    distance = sum((a[i] + a[i + 2] - b[i] - b[i + 2]) ** 2 for i in range(2)) / 4
    diagonal = sum((torch.maximum(a[i + 2], b[i + 2]) - torch.minimum(a[i], b[i])) ** 2 for i in range(2))
    mismatch = 4 / math.pi**2 * (torch.atan2(*sizes[0]) - torch.atan2(*sizes[1])) ** 2
    return iou - distance / diagonal - (mismatch / (1 - iou + mismatch + 1e-7)).detach() * mismatch
