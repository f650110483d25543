"""The undecoded maps of a YOLO head with anchors, which only the user knows."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jdl import ops
from jdl._imported.columns import Decoded, Outputs
from jdl._imported.evidence import Evidence, MisfitError, Probes, Size, expect


class NeedsAnchorsError(MisfitError):
    """The outputs look like raw maps."""


class RawMap(NamedTuple):
    output: int
    rows_axis: int  # The map's columns follow it, and the other axes hold the anchors and their entries.
    anchors: tuple[tuple[float, ...], ...]
    has_logits: bool


@dataclasses.dataclass(frozen=True)
class RawMaps:
    maps: tuple[RawMap, ...]
    new_coords: bool  # YOLOv5's coding of boxes, in place of YOLOv3's

    def __call__(self, outputs: Outputs, size: Size) -> Decoded:
        levels = []
        for output, axis, anchors, has_logits in self.maps:
            y = jnp.moveaxis(outputs[output], (axis, axis + 1), (1, 2))
            y = y.reshape(*y.shape[:3], -1)
            y = jax.nn.sigmoid(y) if self.new_coords and has_logits else y
            levels.append(ops.decode_yolo(y, anchors, size, scale_x_y=1 + self.new_coords, new_coords=self.new_coords))
        return tuple(jnp.concatenate(each, 1) for each in zip(*levels, strict=True))


def raw_maps(evidence: Evidence, new_coords: bool) -> RawMaps:
    """Each output must be the whole result of one convolution."""
    found = {}
    for output, shape in enumerate(evidence.shapes):
        maps = evidence.maps(output)
        expect(len(shape) in (4, 5) and [*map(len, maps.values())] == [1])
        [(size, [channels])] = maps.items()
        probes = evidence.probes[output]
        kind = Probes(*(each.reshape(-1, 1) for each in probes)).kinds()
        expect(channels >= 6 and (kind == "l" or (kind == "s" and new_coords)))
        found[evidence.stride_of(size)] = output, _rows_axis(probes, size, channels), channels, kind == "l"
    expect(len(found) == len(evidence.shapes) and len({channels for _, _, channels, _ in found.values()}) == 1)
    if not (anchors := evidence.graph.convention.anchors):
        raise NeedsAnchorsError
    count, rest = divmod(len(anchors), len(found))
    expect(
        not rest
        and channels % count == 0
        and channels // count >= 6
        and (len(shape) == 4 or shape[-1] * count == channels),
        f"{len(anchors)} anchors do not suit {len(found)} maps of {channels} channels",
    )
    levels = [found[stride] for stride in sorted(found)]
    return RawMaps(
        tuple(
            RawMap(output, axis, anchors[at * count : (at + 1) * count], has_logits)
            for at, (output, axis, _, has_logits) in enumerate(levels)
        ),
        new_coords,
    )


def _rows_axis(probes: Probes, size: Size, channels: int) -> int:
    """The made-up logits rise from cell to cell, and are the same in all of a cell's channels."""
    ramp = probes.ramp[0]
    for axis in (1, 0):
        if ramp.shape[axis : axis + 2] == size and ramp.size == size[0] * size[1] * channels:
            cells = (ramp.transpose(1, 2, 0, *range(3, ramp.ndim)) if axis else ramp).reshape(-1, channels)
            if (cells == cells[:, :1]).all() and (cells[1:] >= cells[:-1]).all():
                return axis + 1
    raise MisfitError
