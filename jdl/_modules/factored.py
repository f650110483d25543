"""An array that is held as 8-bit integers."""

import math
from typing import NamedTuple

import numpy as np


class Factored(NamedTuple):
    values: np.ndarray  # int8, unless there are no factors
    factors: tuple[np.ndarray, ...]  # float32; each broadcasts to the values

    def product(self) -> np.ndarray:
        return math.prod(self.factors, start=self.values)
