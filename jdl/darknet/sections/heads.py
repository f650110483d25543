"""The detection heads: what each outputs as a layer, and the boxes that it stands for."""

import dataclasses
from typing import ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jdl import ops
from jdl._backend import grids
from jdl._base.errors import CfgError, ShapeError
from jdl.darknet._section import Section, Site, key, keys
from jdl.darknet.sections.stateless import Stateless

Decoded = tuple[jax.Array, jax.Array]

_MAX_ANCHORS = 4096


@dataclasses.dataclass(frozen=True)
class Head(Stateless):
    classes: int = key(20, minimum=1)
    num: int = key(1, minimum=1)

    ignored_keys = Section.ignored_keys | keys(
        """jitter resize random max ignore_thresh truth_thresh iou_thresh iou_thresh_kind iou_loss iou_normalizer
        obj_normalizer cls_normalizer delta_normalizer uc_normalizer max_delta objectness_smooth label_smooth_eps
        focal_loss counters_per_class show_details map beta1 embedding_layer track_history_size sim_thresh
        dets_for_show dets_for_track track_ciou_norm bias_match rescore absolute thresh classfix log forced reorg
        object_scale noobject_scale class_scale coord_scale mask_scale"""
    )

    def decode(self, raw: jax.Array, size: tuple[int, int], dialect: str) -> Decoded:
        raise NotImplementedError

    def score_bounds(self, raw: jax.Array) -> jax.Array | None:
        """Returns [N, K], which no score of a decoded box exceeds, if that is cheap to find."""
        return None

    def distance_exponent(self) -> float | None:
        return None


@dataclasses.dataclass(frozen=True)
class AnchorHead(Head):
    anchors: tuple[float, ...] | None = None

    box_entries: ClassVar[int] = 5

    def slots(self) -> tuple[int, ...]:
        """The anchors that this head predicts."""
        return tuple(range(self.num))

    def anchor_sizes(self) -> np.ndarray:
        pairs = np.full((self.num, 2), 0.5) if self.anchors is None else np.reshape(self.anchors, (-1, 2))
        return pairs[list(self.slots())].astype(np.float32)

    def check(self, site: Site) -> None:
        if self.num > _MAX_ANCHORS:
            raise CfgError(f"num={self.num} is over the limit of {_MAX_ANCHORS}")
        if not all(0 <= slot < self.num for slot in self.slots()):
            raise CfgError(f"mask must name anchors from 0 to {self.num - 1}, as num={self.num}")
        given = len(self.anchors or ())
        needed = 2 * max(self.slots()) + 2
        if given and (given % 2 or given < needed or given > 2 * self.num):
            raise CfgError(
                f"anchors has {given} numbers, but num={self.num} needs {2 * self.num}: a width and a height each"
            )
        count = len(self.slots())
        entries = self.box_entries + self.classes
        if site.channels != count * entries:
            raise CfgError(
                f"classes={self.classes} with {count} anchors needs filters={count * entries}, which is "
                f"{count} * ({self.classes} + {self.box_entries}), in the layer before; that has {site.channels}"
            )

    def entries(self, raw: jax.Array) -> jax.Array:
        return raw.reshape(*raw.shape[:3], len(self.slots()), self.box_entries + self.classes)


@dataclasses.dataclass(frozen=True)
class MaskedHead(AnchorHead):
    mask: tuple[int, ...] | None = None
    scale_x_y: float = key(1.0, dialect="alexeyab")
    nms_kind: Literal["default", "greedynms", "diounms", "cornersnms"] = key("default", dialect="alexeyab")
    beta_nms: float = 0.6

    def slots(self) -> tuple[int, ...]:
        return self.mask or super().slots()

    def distance_exponent(self) -> float | None:
        return {"greedynms": 0.6, "diounms": self.beta_nms}.get(self.nms_kind)


@dataclasses.dataclass(frozen=True)
class YoloSection(MaskedHead):
    new_coords: bool = key(False, dialect="alexeyab")

    def apply(self, inputs: tuple[jax.Array, ...], dialect: str) -> jax.Array:
        return grids.activate_yolo(self.entries(inputs[0]), self.scale_x_y, self.new_coords).reshape(inputs[0].shape)

    def decode(self, raw: jax.Array, size: tuple[int, int], dialect: str) -> Decoded:
        return ops.decode_yolo(raw, self.anchor_sizes(), size, scale_x_y=self.scale_x_y, new_coords=self.new_coords)

    def score_bounds(self, raw: jax.Array) -> jax.Array | None:
        objectness = raw.reshape(len(raw), -1, self.box_entries + self.classes)[..., 4]
        return None if self.new_coords else jax.nn.sigmoid(objectness.astype(jnp.float32))


@dataclasses.dataclass(frozen=True)
class GaussianYolo(MaskedHead):
    """Each of x, y, width and height is followed by its uncertainty."""

    yolo_point: Literal["center", "left_top", "right_bottom"] = "center"

    box_entries = 9

    def _activate(self, entries: jax.Array) -> jax.Array:
        squashed = jax.nn.sigmoid(entries)
        offsets = grids.stretch_offsets(squashed[..., 0:4:2], self.scale_x_y)
        return squashed.at[..., 0:4:2].set(offsets).at[..., 4:8:2].set(entries[..., 4:8:2])

    def apply(self, inputs: tuple[jax.Array, ...], dialect: str) -> jax.Array:
        return self._activate(self.entries(inputs[0])).reshape(inputs[0].shape)

    def decode(self, raw: jax.Array, size: tuple[int, int], dialect: str) -> Decoded:
        entries, anchors = grids.split_anchors("Gaussian_yolo", raw, self.anchor_sizes(), self.box_entries)
        entries = self._activate(entries)
        boxes = grids.place_on_grid(entries[..., 0:4:2], jnp.exp(entries[..., 4:8:2]), anchors, size)
        shift = {"center": 0.0, "left_top": 0.5, "right_bottom": -0.5}[self.yolo_point]
        certainty = 1 - entries[..., 1:8:2].mean(-1, keepdims=True)
        return grids.flatten(
            boxes.at[..., :2].add(shift * boxes[..., 2:]), entries[..., 8:9] * entries[..., 9:] * certainty
        )


@dataclasses.dataclass(frozen=True)
class Region(AnchorHead):
    coords: int = 4
    softmax: bool = False
    tree: str | None = None

    ignored_keys = Head.ignored_keys | keys("sqrt")
    unsupported_keys = Section.unsupported_keys | keys("background")

    def check(self, site: Site) -> None:
        if self.coords != 4:
            raise CfgError(f"jdl supports only coords=4, not {self.coords}")
        super().check(site)

    def _class_activation(self, dialect: str) -> str:
        return "softmax" if self.softmax else "logistic" if dialect == "pjreddie" else "linear"

    def apply(self, inputs: tuple[jax.Array, ...], dialect: str) -> jax.Array:
        entries = self.entries(inputs[0])
        offsets = jax.nn.sigmoid(entries[..., :2]) if dialect == "pjreddie" else entries[..., :2]
        classes = grids.CLASS_ACTIVATIONS[self._class_activation(dialect)](entries[..., 5:])
        parts = [offsets, entries[..., 2:4], jax.nn.sigmoid(entries[..., 4:5]), classes]
        return jnp.concatenate(parts, -1).reshape(inputs[0].shape)

    def decode(self, raw: jax.Array, size: tuple[int, int], dialect: str) -> Decoded:
        return ops.decode_region(raw, self.anchor_sizes(), class_activation=self._class_activation(dialect))

    def refusal(self) -> str | None:
        return self.tree and "jdl does not run a [region] over a tree= of classes"


@dataclasses.dataclass(frozen=True)
class Detection(Head):
    """YOLOv1's flat vector: the classes of every cell, then every objectness, then every box."""

    classes: int = key(1, minimum=1)
    coords: int = 4
    side: int = key(7, minimum=1)
    softmax: bool = False
    sqrt: bool = False

    def _parts(self, raw: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        flat = jax.lax.collapse(raw.transpose(0, 3, 1, 2), 1)
        cells = self.side**2
        if self.coords != 4 or flat.shape[1] != cells * (self.classes + 5 * self.num):
            raise ShapeError(
                f"side={self.side}, classes={self.classes} and num={self.num} need coords=4 and "
                f"{cells * (self.classes + 5 * self.num)} inputs, not {flat.shape[1]}"
            )
        classes, objectness, boxes = jnp.split(flat, [cells * self.classes, cells * (self.classes + self.num)], 1)
        grid = (raw.shape[0], self.side, self.side)
        classes = classes.reshape(*grid, 1, self.classes)
        classes = jax.nn.softmax(classes) if self.softmax else classes
        return classes, objectness.reshape(*grid, self.num, 1), boxes.reshape(*grid, self.num, 4)

    def apply(self, inputs: tuple[jax.Array, ...], dialect: str) -> jax.Array:
        n, h, w, c = inputs[0].shape
        flat = jnp.concatenate([jax.lax.collapse(part, 1) for part in self._parts(inputs[0])], 1)
        return flat.reshape(n, c, h, w).transpose(0, 2, 3, 1)

    def decode(self, raw: jax.Array, size: tuple[int, int], dialect: str) -> Decoded:
        classes, objectness, boxes = self._parts(raw.astype(jnp.float32))
        sizes = boxes[..., 2:] ** 2 if self.sqrt else boxes[..., 2:]
        centred = grids.place_on_grid(boxes[..., :2], sizes, jnp.ones((self.num, 2), jnp.float32), (1, 1))
        return grids.flatten(centred, objectness * classes)
