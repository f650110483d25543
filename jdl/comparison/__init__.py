"""Checks a Darknet network against another runtime, layer by layer."""

from jdl.comparison._comparing import Comparison, compare
from jdl.comparison._writing import save_dump

__all__ = ["Comparison", "compare", "save_dump"]
