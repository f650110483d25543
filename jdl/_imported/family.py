"""What each file of the package `families` defines, as its FAMILY."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jdl._imported.columns import Decoded, Outputs
from jdl._imported.evidence import Evidence, Size
from jdl._imported.graph import Graph
from jdl._imported.options import with_order
from jdl._modules.trainable import Loss, Refit

Fields = Mapping[str, Any]  # of a DetectorSpec

BYTES = {"mean": 0.0, "std": 1 / 255}  # pixels from 0 to 255
IMAGENET_RGB = {"bgr": False, "mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
IMAGENET_BGR = with_order(IMAGENET_RGB, bgr=True)


@dataclasses.dataclass(frozen=True)
class Reading:
    """What a family makes of a graph that fits it."""

    decode: Callable[[Outputs, Size], Decoded]
    spec: Fields = dataclasses.field(default_factory=dict)  # those that depend on the graph, such as the task
    names: tuple[str, ...] | None = None


class Refitting(NamedTuple):
    """How a family is fine-tuned. Both functions also take the `decode` of its reading."""

    refitted: Callable[[Evidence, Any, Refit, Size], Graph]  # gives the graph for that size, with its `logits`
    loss: Callable[[Evidence, Any], Loss]  # of those logits


@dataclasses.dataclass(frozen=True)
class Family:
    """A way to prepare pixels and to read outputs.

    Attributes:
        read: proves that a graph fits, or raises a MisfitError.
        outputs: describes the outputs that it takes, for an error.
        spec: its pixels, and its rules of selection.
        is_named_by: whether an ONNX file's metadata may be that of this family's exporter.
        deviation: the range in which a rightly fed first convolution has the deviation of its outputs.
        refitting: None if jdl cannot fine-tune the family.
    """

    read: Callable[[Evidence], Reading]
    outputs: str
    spec: Fields
    is_named_by: Callable[[Mapping[str, str]], bool] = lambda _: False
    deviation: tuple[float, float] | None = (0.005, 100)
    refitting: Refitting | None = None
