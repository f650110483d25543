"""Spends a budget of error where it buys the most time."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np


class Option(NamedTuple):
    cost: float
    saving: float


def choose(options: Mapping[str, Sequence[Option]], budget: float) -> dict[str, int]:
    """Picks at most one option for each layer, so that the costs fit the budget and the savings are large.

    Each layer takes the option with the most saving less a price times its cost, and the price is found by bisection.
    """
    if not options:
        return {}
    table = np.array([[Option(0, 0), *each] for each in options.values()], float)
    costs, savings = np.nan_to_num(table[..., 0], nan=1e100, posinf=1e100), table[..., 1]
    low, high = -100.0, 200.0  # the price's logarithm
    for _ in range(50):
        middle = (low + high) / 2
        picked = (savings - np.exp(middle) * costs).argmax(1)
        low, high = (low, middle) if costs[np.arange(len(costs)), picked].sum() <= budget else (middle, high)
    picked = (savings - np.exp(high) * costs).argmax(1)
    # The layer that did not fit may be a large one, and leave room for others.
    left = budget - costs[np.arange(len(costs)), picked].sum()
    for row in np.argsort(costs[:, 1] / savings[:, 1]):
        if not picked[row] and (fitting := np.flatnonzero(costs[row, 1:] <= left)).size:
            picked[row] = fitting[0] + 1
            left -= costs[row, picked[row]]
    return {name: int(index) - 1 for name, index in zip(options, picked, strict=True) if index}
