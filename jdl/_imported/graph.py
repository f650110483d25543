"""A network as its file describes it: nodes with ONNX's meaning, and named constants."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jdl._base.errors import JdlError
from jdl._graph.onnx_builder import OnnxGraph, OnnxNode
from jdl._imported.convention import Convention

MAX_NODES = 20_000
MAX_FILE_BYTES = 2**31 - 1  # protobuf's own limit
MAX_CONSTANT_VALUES = 2**29  # in all the weights and constants together
MAX_COMPUTED_VALUES = 2**26  # in a constant that a node makes larger than its inputs

# How NumPy and JAX refuse arguments that make no sense.
_REFUSALS = (ValueError, TypeError, LookupError, ArithmeticError, AttributeError, AssertionError, NotImplementedError)


class Input(NamedTuple):
    name: str
    shape: tuple[int, int, int]  # height, width and channels
    batch: int | None = 1  # None if the file takes any
    any_size: bool = False
    channels_last: bool = False


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Graph(OnnxGraph):
    path: str
    input: Input
    convention: Convention = dataclasses.field(default_factory=Convention)
    logits: tuple[str, ...] = ()  # the outputs in training mode, once the graph is refitted

    @property
    def results(self) -> tuple[str, ...]:
        return *self.outputs, *self.logits


@contextlib.contextmanager
def blaming(path: str, node: OnnxNode, noun: str = "node") -> Iterator[None]:
    """Names the file and the node in whatever error the node's arguments cause."""
    try:
        with np.errstate(all="ignore"):
            yield
    except _REFUSALS as error:
        cause = str(error).strip().partition("\n")[0][: len(path) + 400]
        if isinstance(error, JdlError):
            cause = cause.partition("): ")[2] if cause.startswith(f"{path}, node ") else cause  # a node of this layer
        else:
            cause = f"its inputs and attributes do not fit: {cause}"
        kind = type(error) if isinstance(error, JdlError) else JdlError
        raise kind(f"{path}, {noun} {node.name!r} ({node.op}): {cause}") from None


def check_size(shape: Sequence[int], limit: int = MAX_COMPUTED_VALUES) -> None:
    if min(shape, default=0) < 0 or math.prod(max(int(length), 1) for length in shape) > limit:
        raise JdlError(f"a shape of {list(map(int, shape))} is negative, or over the limit of {limit:,} values")
