"""Lays out the maps that one step of a program hands to another."""

import dataclasses
from collections.abc import Mapping

from jdl_kernels.cpu.steps import CACHE_LINE
from jdl_kernels.cpu.tensors import Storage


@dataclasses.dataclass
class _Block:
    storages: list[Storage]
    size: int = 0
    last_use: int = -1


def lay_out(lives: Mapping[Storage, list[int]]) -> tuple[dict[Storage, int], int]:
    """Takes each storage's first and last use. Returns their offsets, and the floats that they need in all.

    Memory is reused, which keeps it in cache. Threads split a map from top to bottom, and writing a line that another
    core holds is slow. So the maps that share a block are centred in it, and those of one size prefer one block.
    """
    blocks: list[_Block] = []
    for storage, (birth, death) in lives.items():
        size = storage.size

        def misfit(block: _Block, size: int = size) -> tuple[int, ...]:
            return max(size - block.size, 0), block.storages[-1].size != size, -block.last_use

        block = min((block for block in blocks if block.last_use < birth), key=misfit, default=None)
        if block is None:
            blocks.append(block := _Block([]))
        block.storages.append(storage)
        block.size = max(block.size, size + -size % CACHE_LINE)
        block.last_use = death
    offsets: dict[Storage, int] = {}
    total = 0
    for block in blocks:
        offsets |= {each: total + (block.size - each.size) // (2 * CACHE_LINE) * CACHE_LINE for each in block.storages}
        total += block.size
    return offsets, total
