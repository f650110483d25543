"""The head of an anchor-free detector."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Unpack

import jax
from flax import nnx

from jdl._backend.activations import Activation
from jdl._base import checks
from jdl._base.choices import TASKS
from jdl._base.errors import JdlError
from jdl._modules.building import ConvOptions, cells_of, shared_options, without_norm
from jdl._modules.trainable import Refit, refit_head, take_filters
from jdl._tasks.anchor_free import COCO_KEYPOINTS, head_keypoints
from jdl.nn._convolution import ConvBlock
from jdl.nn._mobile import SeparableConv
from jdl.nn._task_heads import AngleHead, KeypointHead, MaskHead, PrototypeSource, TaskHead


class DecoupledHead(nnx.Module):
    """Predicts a box and class logits for every cell, in separate branches (Ge et al., 2021, arXiv:2107.08430).

    Each map has its own two branches, each of two 3x3 convolutions and a linear 1x1 one. It takes a list of
    [N, H, W, C] maps, and returns box logits [N, K, 4 * bins] and class logits [N, K, num_classes], as
    `jdl.ops.decode_anchor_free` and `task_aligned_loss` take them. A task's head adds its own arrays.
    `jdl.train` and `jdl.refit` change its classes and its task.

    Args:
        in_features: each map's channels, the finest first.
        num_classes: the number of classes. There is no background class.
        task: "detect"; or "segment", "pose" or "obb", which add a `MaskHead`, a `KeypointHead` or an `AngleHead`.
        keypoints: for "pose", the number of points, and 3 or 2 values for each: with a confidence or without.
        prototypes: for "segment", what the prototypes are made from, as in `MaskHead`.
        bins: the bins of each side's distribution. With 1 it predicts the distance itself, and keypoints and angles
            likewise, as YOLO26 does.
        box_features: the box branches' channels; by default the largest of 16, 4 * bins and a quarter of the first
            map's.
        class_features: the class branches' channels; by default the first map's, or up to 100 for more classes.
        task_features: the channels of the task's branches, if they are not the usual ones.
        separable_boxes: build the box branches of `SeparableConv`s.
        separable_classes: build the class branches of them, as YOLO11 does.
        extra_outputs: further values for each cell from the box branches, such as an objectness. They are returned
            as the last array, [N, K, extra_outputs].
        activation: the 3x3 convolutions' activation.
        rngs: the source of the initial weights.
        options: further arguments for every `ConvBlock`, such as `norm`.

    Attributes:
        box_layers, class_layers: the branch for each map.
        task_head: the task's head, or None.

    Example:
        >>> head = jdl.nn.DecoupledHead([8, 16], num_classes=3, rngs=nnx.Rngs(0))
        >>> [each.shape for each in head([jnp.ones((1, 4, 6, 8)), jnp.ones((1, 2, 3, 16))])]
        [(1, 30, 64), (1, 30, 3)]
    """

    def __init__(
        self,
        in_features: Sequence[int],
        num_classes: int,
        *,
        task: str = "detect",
        keypoints: tuple[int, int] = COCO_KEYPOINTS,
        prototypes: PrototypeSource = "finest",
        bins: int = 16,
        box_features: int | None = None,
        class_features: int | None = None,
        task_features: int | None = None,
        separable_boxes: bool = False,
        separable_classes: bool = False,
        extra_outputs: int = 0,
        activation: Activation = "silu",
        rngs: nnx.Rngs,
        **options: Unpack[ConvOptions],
    ) -> None:
        shared = shared_options("DecoupledHead", options, activation, rngs)
        self._in_features = in_features = checks.channel_counts("DecoupledHead", in_features)
        self.num_classes = num_classes = checks.positive("DecoupledHead", "num_classes", num_classes)
        self._sides = sides = 4 * checks.positive("DecoupledHead", "bins", bins)
        self.class_features = int(class_features or max(in_features[0], min(num_classes, 100)))
        box_features = box_features or max(16, sides, in_features[0] // 4)

        def branches(hidden: int, separable: bool, outputs: int, bias: float) -> nnx.List:
            conv = functools.partial(SeparableConv if separable else ConvBlock, **shared)
            last = functools.partial(ConvBlock, bias_init=nnx.initializers.constant(bias), **without_norm(shared))
            return nnx.List(
                nnx.Sequential(conv(each, hidden, 3), conv(hidden, hidden, 3), last(hidden, outputs, 1))
                for each in in_features
            )

        # Fresh boxes must have an area, or they would overlap no truth and get no weight.
        self.box_layers = branches(box_features, separable_boxes, sides + extra_outputs, bias=1.0)
        self.class_layers = branches(self.class_features, separable_classes, num_classes, _prior(num_classes))
        # Refitting builds another task's head in the same style.
        self._style = nnx.static((prototypes, activation, tuple(options.items())))
        if task != "pose" and keypoints != COCO_KEYPOINTS:
            raise JdlError(f"DecoupledHead: keypoints is for task='pose', and not for {task!r}")
        self._set_task(task, keypoints, task_features, rngs)

    def _set_task(self, task: str, keypoints: tuple[int, int], features: int | None, rngs: nnx.Rngs) -> None:
        checks.choice("DecoupledHead", "task", task, TASKS)
        prototypes, activation, options = self._style
        is_direct = self._sides == 4
        kinds: dict[str, Callable[..., TaskHead]] = {
            "segment": functools.partial(MaskHead, prototypes=prototypes),
            "pose": functools.partial(KeypointHead, keypoints=keypoints, direct=is_direct),
            "obb": functools.partial(AngleHead, direct=is_direct),
        }
        self.task_head: TaskHead | None = None
        if task in kinds:
            head = kinds[task](self._in_features, features=features, activation=activation, rngs=rngs, **dict(options))
            self.task_head = nnx.data(head)
        self.task = task

    def __call__(self, maps: Sequence[jax.Array]) -> tuple[jax.Array, ...]:
        maps = checks.maps("DecoupledHead", maps, len(self.box_layers))
        boxes, classes = (
            [layer(x) for layer, x in zip(layers, maps, strict=True)] for layers in (self.box_layers, self.class_layers)
        )
        cells, class_logits = cells_of(boxes, boxes[0].shape[3]), cells_of(classes, self.num_classes)
        extras = () if self.task_head is None else self.task_head(maps)
        if cells.shape[2] == self._sides:
            return cells, class_logits, *extras
        return cells[..., : self._sides], class_logits, *extras, cells[..., self._sides :]


def _prior(classes: int) -> float:
    """Returns the initial class bias, at which about one cell in 300 holds an object."""
    return -math.log(300 * classes)


@refit_head.register
def _refit(head: DecoupledHead, refit: Refit) -> None:
    if refit.changes(head.num_classes):
        for branch in head.class_layers:
            last = branch.layers[-1]
            take_filters(last, last, head.num_classes, refit.kept, _prior(refit.classes))
        head.num_classes = refit.classes
    if head.task != refit.old_task:  # The model gets its task's arrays from a branch of the user's own.
        return
    keypoints = head_keypoints(refit.skeleton)
    if head.task != refit.task or (isinstance(head.task_head, KeypointHead) and head.task_head.keypoints != keypoints):
        head._set_task(refit.task, keypoints, None, nnx.Rngs(refit.seed))
