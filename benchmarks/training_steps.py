"""One gradient of a network under batch statistics, in jdl and in PyTorch.

A Darknet network's loss is its heads' mean square, and YOLOv8's is its own. Each step returns the loss and the norm of
its gradient.
"""

import functools
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jdl
from jdl._graph.nodes import Conv
from jdl._graph.plan import Plan


def mean_square(heads: Any) -> jax.Array | int:
    return sum(jnp.mean(head**2) for head in jax.tree.leaves(heads))


def in_jdl(
    model: nnx.Module, x: jax.Array, loss_of: Callable[..., Any] = mean_square, *truths: jax.Array
) -> functools.partial:
    model = nnx.clone(model)
    model.train()
    graph, parameters, rest = cast(Any, nnx.split(model, nnx.Param, ...))

    def loss(parameters: nnx.State, rest: nnx.State, x: jax.Array, *truths: jax.Array) -> jax.Array:
        return loss_of(nnx.merge(graph, parameters, rest, copy=True)(x), *truths)

    def step(*arguments: Any) -> list[jax.Array]:
        value, gradients = jax.value_and_grad(loss)(*arguments)
        return [value, optax.tree.norm(gradients)]

    return functools.partial(jax.jit(step), parameters, rest, x, *truths)


def in_torch(model: jdl.darknet.Network, plan: Plan, x: np.ndarray) -> Callable[[], list[float]]:
    """Builds the step from the model's weights and the wiring of `plan`, in which only activations are fused."""
    import torch
    from with_torch import ACTIVATIONS, Torch, run_plan

    peer = Torch("cpu", "float32")
    learned: list[torch.Tensor] = []
    blocks = (layer for layer in model.layers if isinstance(layer, jdl.nn.ConvBlock))

    def trainable(conv: Conv) -> Callable[[torch.Tensor], torch.Tensor]:
        block = next(blocks)
        strides, padding, dilation, groups = conv.geometry
        vectors: list[Any] = [block.bias] if block.norm is None else [block.norm.scale, block.norm.bias]
        kernel, *rest = [peer.tensor(block.kernel[...], (3, 2, 0, 1)), *(peer.tensor(v[...], (0,)) for v in vectors)]
        learned.extend(tensor.requires_grad_() for tensor in (kernel, *rest))

        def forward(x: torch.Tensor) -> torch.Tensor:
            bias = rest[0] if len(rest) == 1 else None
            y = torch.conv2d(x, kernel, bias, strides, [before for before, _ in padding], dilation, groups)
            y = y if len(rest) == 1 else torch.nn.functional.batch_norm(y, None, None, rest[0], rest[1], True)
            return ACTIVATIONS[conv.activation](y)

        return forward

    nodes = [
        node._replace(op=trainable(node.op) if isinstance(node.op, Conv) else peer.translate(node.op))
        for node in plan.nodes
    ]
    translated = plan.with_nodes(nodes)
    images = peer.tensor(x)

    def step() -> list[float]:
        loss = torch.stack([head.square().mean() for head in run_plan(translated, images)]).sum()
        norm = torch.stack([gradient.norm() for gradient in torch.autograd.grad(loss, learned)]).norm()
        return [loss.item(), norm.item()]

    return step


def yolov8_steps(x: np.ndarray) -> tuple[functools.partial, Callable[[], list[float]]]:
    """Returns the steps of a fresh YOLOv8n in jdl and in PyTorch, with 16 random truths in each image."""
    import yolov8_in_torch

    random = np.random.default_rng(0)
    corners = random.uniform(0, 0.6, (len(x), 16, 2))
    boxes = np.concatenate([corners, corners + random.uniform(0.03, 0.4, corners.shape)], 2, dtype=np.float32)
    labels = random.integers(0, 80, (len(x), 16), np.int32)
    model = jdl.yolo.YOLOv8(80, rngs=nnx.Rngs(0))

    def loss(logits: tuple[jax.Array, jax.Array], boxes: jax.Array, labels: jax.Array) -> jax.Array | int:
        return sum(jdl.ops.task_aligned_loss(*logits, boxes, labels, x.shape[1:3]))

    images, *truths = jax.device_put([x, boxes, labels])
    return in_jdl(model, images, loss, *truths), yolov8_in_torch.step(model, x, boxes, labels)
