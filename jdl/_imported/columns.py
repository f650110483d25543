"""Picks columns out of a model's outputs, in whatever layout its file has them."""

import dataclasses
import re
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jdl import ops
from jdl._imported.evidence import Evidence, Grid, MisfitError, Sheet, Size, count_rows, expect

Outputs = Sequence[jax.Array]
Decoded = tuple[jax.Array, ...]


@dataclasses.dataclass(frozen=True)
class Columns:
    """Neighbouring columns of one output."""

    output: int
    start: int
    stop: int
    width: int  # of the whole output
    cells_last: bool
    rows: int | Grid  # only an output with no axis for the images needs this

    @classmethod
    def of(cls, sheet: Sheet, start: int = 0, stop: int | None = None) -> "Columns":
        stop = sheet.width if stop is None else stop
        return cls(sheet.output, start, stop, sheet.width, sheet.cells_last, sheet.grid or sheet.rows)

    @property
    def count(self) -> int:
        return self.stop - self.start

    def __call__(self, outputs: Outputs, size: Size = (0, 0)) -> jax.Array:
        """Returns [N, K, count]."""
        y = outputs[self.output]
        if y.ndim == 2:
            y = y.reshape(-1, self.rows if isinstance(self.rows, int) else count_rows(self.rows, size), self.width)
        y = y.swapaxes(1, 2) if self.cells_last else y.reshape(len(y), -1, self.width)
        return y[..., self.start : self.stop]


@dataclasses.dataclass(frozen=True)
class Levels:
    """Undecoded columns for the cells of every map, from one output or from one for each map."""

    parts: tuple[Columns, ...]
    grid: Grid

    @property
    def count(self) -> int:
        return self.parts[0].count

    def __call__(self, outputs: Outputs, size: Size) -> jax.Array:
        return jnp.concatenate([part(outputs, size) for part in self.parts], 1)

    def cells(self, size: Size) -> tuple[np.ndarray, np.ndarray]:
        """Each row's cell, as its top left corner in pixels [1, K, 2], and its stride [1, K, 1]."""
        levels = [
            [each.repeat(anchors, 0) for each in ops.grid_points(size, [stride])] for stride, anchors in self.grid
        ]
        centres, strides = (np.concatenate(each) for each in zip(*levels, strict=True))
        return (centres - strides[:, None] / 2)[None], strides[None, :, None]


def find_levels(evidence: Evidence, kinds: str, nth: int = 0) -> Levels | None:
    """Joins the outputs whose columns match the pattern `kinds`, taking the `nth` where a map has several.

    If the pattern has a group, only that group's columns are taken.
    """
    by_grid: dict[Grid, list[tuple[Sheet, tuple[int, int]]]] = {}
    for sheet in evidence.sheets:
        if sheet.grid and (match := re.fullmatch(kinds, sheet.kinds)):
            by_grid.setdefault(sheet.grid, []).append((sheet, match.span(match.lastindex or 0)))
    chosen = [found[nth] for _, found in sorted(by_grid.items()) if len(found) > nth]
    if not chosen:
        return None
    grid = tuple(level for sheet, _ in chosen for level in sheet.grid)
    expect(len({span for _, span in chosen}) == 1 and len({level.stride for level in grid}) == len(grid))
    expect(all(sheet.is_in_order for sheet, _ in chosen), "its rows do not go by map, row, column and anchor")
    expect(
        sum(sheet.rows for sheet, _ in chosen) == count_rows(grid, evidence.size),
        f"the sides of its input must be multiples of {grid[-1].stride}",
    )
    return Levels(tuple(Columns.of(sheet, *span) for sheet, span in chosen), grid)


def levels(evidence: Evidence, kinds: str, nth: int = 0) -> Levels:
    if (found := find_levels(evidence, kinds, nth)) is None:
        raise MisfitError
    return found


def expect_only(evidence: Evidence, *found: Levels | None) -> None:
    """These must be all of the graph's outputs, and have the same cells."""
    present = [each for each in found if each]
    expect(len({each.grid for each in present}) == 1)
    expect(len({part.output for each in present for part in each.parts}) == len(evidence.shapes))


def in_fractions(pixels: jax.Array, size: Size) -> jax.Array:
    """Takes pairs of x and y along the last axis."""
    return pixels / np.array(size[::-1] * (pixels.shape[-1] // 2), np.float32, ndmin=pixels.ndim)


def corners_in_fractions(centres: jax.Array, sizes: jax.Array, size: Size) -> jax.Array:
    return in_fractions(ops.convert_boxes(jnp.concatenate([centres, sizes], -1), "cxcywh", "xyxy"), size)


def landmarks(offsets: jax.Array, origins: np.ndarray, steps: np.ndarray | float, size: Size) -> jax.Array:
    """Turns offsets [N, K, 2P] from origins [1, K, 2], in units of `steps`, into keypoints [N, K, P, 2]."""
    return in_fractions(origins[:, :, None] + (offsets * steps).reshape(*offsets.shape[:2], -1, 2), size)
