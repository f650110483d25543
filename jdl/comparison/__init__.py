"""A model layer by layer: its summary, its dumps, and comparisons with other runtimes."""

from jdl.comparison._comparing import Comparison, compare
from jdl.comparison._summary import summarize
from jdl.comparison._writing import save_dump

__all__ = ["Comparison", "compare", "save_dump", "summarize"]
