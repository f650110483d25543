"""Tries families on a graph, and says which ones fit."""

from typing import Any

import numpy as np

from jdl._base.detector import DetectorSpec
from jdl._base.errors import JdlError
from jdl._imported.convention import UnknownConventionError
from jdl._imported.evidence import Evidence, MisfitError
from jdl._imported.families import FAMILIES, family_named
from jdl._imported.family import Reading
from jdl._imported.graph import Graph
from jdl._imported.raw_maps import NeedsAnchorsError
from jdl._modules.building import frozen

_MAX_LISTED = 4


def attempt(name: str, evidence: Evidence) -> Reading | MisfitError:
    try:
        with np.errstate(all="ignore"):
            return family_named(name).read(evidence)
    except MisfitError as error:
        return error
    except JdlError:  # Its last nodes do not run on made-up logits.
        return MisfitError()


def reading_of(name: str, evidence: Evidence) -> Reading:
    if isinstance(result := attempt(name, evidence), Reading):
        return result
    if isinstance(result, NeedsAnchorsError):
        raise JdlError(
            f"{evidence.graph.path}: its outputs are raw maps, so give their --anchors W,H,W,H,... from the finest on"
        )
    raise UnknownConventionError(_refusal(name, result, evidence))


def named_by_metadata(graph: Graph) -> list[str]:
    return [name for name in FAMILIES if family_named(name).is_named_by(graph.metadata)]


def _refusal(name: str, error: MisfitError, evidence: Evidence) -> str:
    reason = str(error) or f"its outputs are {_listed(evidence)}, and the family's are {family_named(name).outputs}"
    return f"{evidence.graph.path}: is not of the family {name!r}: {reason}. {_advice(evidence)}"


def detector_spec(graph: Graph, evidence: Evidence) -> DetectorSpec | None:
    """The spec of the graph's own family, if it has one."""
    if (name := graph.convention.family) is None:
        return None
    reading = reading_of(name, evidence)
    fields: dict[str, Any] = {"align_corners": False, **family_named(name).spec, **reading.spec}
    fields |= {key: frozen(value) for key, value in graph.convention.spec.items() if key != "task"}
    if not graph.input.any_size:
        fields["pad_to_multiple"] = None
    if graph.logits and (refitting := family_named(name).refitting):
        fields["loss"] = refitting.loss(evidence, reading.decode)
    return DetectorSpec(input_shape=graph.input.shape, decode=reading.decode, **fields)


def why_no_detector(evidence: Evidence) -> str:
    graph = evidence.graph
    if graph.convention.refusal:
        return f"{graph.path}: {graph.convention.refusal}"
    for name in named_by_metadata(graph):
        if isinstance(error := attempt(name, evidence), MisfitError) and str(error):
            return _refusal(name, error, evidence)
    return (
        f"{graph.path}: does not say how to prepare pixels, or how its outputs {_listed(evidence)} become boxes. "
        f"{_advice(evidence)}"
    )


def _listed(evidence: Evidence) -> str:
    shapes = [str(list(shape)) for shape in evidence.shapes]
    return ", ".join(shapes[:_MAX_LISTED] + ["..."] * (len(shapes) > _MAX_LISTED))


def _advice(evidence: Evidence) -> str:
    results = {f"--family {name}": attempt(name, evidence) for name in FAMILIES}
    if fitting := [flag for flag, result in results.items() if isinstance(result, Reading)]:
        return f"It fits {' or '.join(fitting)} (in Python, jdl.load's family)"
    if raw := [flag for flag, result in results.items() if isinstance(result, NeedsAnchorsError)]:
        return f"If they are YOLO's raw maps, give {' or '.join(raw)}, and their --anchors W,H,W,H,..."
    return "It fits no family that jdl knows; in Python, give the model a DetectorSpec (docs/onnx.md)"
