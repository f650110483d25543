"""One gradient of a Darknet network under batch statistics, in jdl and in PyTorch.

The loss is the heads' mean square. Each step returns it and the norm of its gradient.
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


def in_jdl(model: nnx.Module, x: jax.Array) -> functools.partial:
    model = nnx.clone(model)
    model.train()
    graph, parameters, rest = cast(Any, nnx.split(model, nnx.Param, ...))

    def loss(parameters: nnx.State, rest: nnx.State, x: jax.Array) -> jax.Array | int:
        return sum(jnp.mean(head**2) for head in jax.tree.leaves(nnx.merge(graph, parameters, rest, copy=True)(x)))

    def step(*arguments: Any) -> list[jax.Array]:
        value, gradients = jax.value_and_grad(loss)(*arguments)
        return [value, optax.tree.norm(gradients)]

    return functools.partial(jax.jit(step), parameters, rest, x)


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
