"""From the graph of an ONNX or a Caffe file to its model: settles its size, its family and its pixels."""

import math
from collections.abc import Iterator, Sequence
from typing import TypeVar

import numpy as np

from jdl._base.detector import DetectorSpec, count_classes
from jdl._base.errors import JdlError, ShapeError
from jdl._imported import interfaces  # noqa: F401, as it registers the model
from jdl._imported.convention import UnknownConventionError
from jdl._imported.evidence import Evidence, Size
from jdl._imported.families import family_named
from jdl._imported.family import Reading
from jdl._imported.front import Front
from jdl._imported.graph import Graph
from jdl._imported.model import ImportedModel
from jdl._imported.options import UserConvention
from jdl._imported.raw_maps import RawMaps
from jdl._imported.recognition import attempt, named_by_metadata, reading_of
from jdl._modules.building import frozen

AnyModel = TypeVar("AnyModel", bound=ImportedModel)


def opened(
    kind: type[AnyModel],
    graph: Graph,
    user: UserConvention,
    names: Sequence[str] | None = None,
    *,
    has_size: bool = True,
    is_settled: bool = False,
) -> AnyModel:
    """`has_size` is False if the input's size is only a default. `is_settled` says that the format gives the family."""
    evidence = _traced(graph, has_size)
    size = None if is_settled else Front(evidence).own_size()
    if size and (graph.input.any_size or (size != evidence.size and user.family)):
        evidence = _traced(_at_size(graph, size), has_size=True)
    graph = evidence.graph
    proven = (name for name in named_by_metadata(graph) if isinstance(attempt(name, evidence), Reading))
    own = graph.convention.family if is_settled else next(proven, None)
    if own and user.family not in (None, own):
        raise JdlError(
            f"{graph.path}: says that its convention is {own!r}, and not {user.family!r}; leave the family out"
        )
    if user.is_bare or not (family := own or user.family):
        model = kind(graph, names, evidence)
        if user.has_pixels or (user.anchors and not user.is_bare):
            raise UnknownConventionError(model.why_no_detector)
        return model
    reading = reading_of(family, evidence)
    if user.anchors and not isinstance(reading.decode, RawMaps):
        raise JdlError(f"{graph.path}: its outputs are not raw maps, so it needs no anchors")
    front = Front(evidence)
    graph = with_family(front, family, reading, user, is_settled)
    model = kind(graph, names or reading.names, evidence)
    spec = model.detector_spec
    assert spec is not None
    for each in (spec.mean, spec.std):
        if isinstance(each, tuple) and len(each) not in (1, spec.input_shape[2]):
            raise JdlError(
                f"{graph.path}: its input has {spec.input_shape[2]} channels, and its convention is for {len(each)}"
            )
    if names is not None and len(names) != (classes := count_classes(model, spec) + spec.background):
        raise JdlError(f"{graph.path}: its metadata has {len(names)} names, but it has {classes} classes")
    if not (is_settled or user.std is not None or is_rightly_fed(front, family, spec)):
        raise UnknownConventionError(
            f"{graph.path}: its first convolution was trained on pixels of another scale than the family {family!r} "
            "has. Give its own --mean, --std and --bgr or --rgb"
        )
    return model


def with_family(front: Front, family: str, reading: Reading, user: UserConvention, is_settled: bool = False) -> Graph:
    """Sets the spec. From the lowest precedence up: the family, the graph's own steps, the file, and the user."""
    graph = front.graph
    fields = {**family_named(family).spec, **reading.spec}
    fields |= {} if is_settled else front.pixels(fields)
    fields |= {key: frozen(value) for key, value in graph.convention.spec.items()}
    fields = user.pixels(graph.path, fields, graph.input.shape[2])
    return graph.replace(convention=graph.convention.replace(family=family, spec=fields))


def _traced(graph: Graph, has_size: bool) -> Evidence:
    """A file may claim to take any size, and yet hold the grids of the one size that it was exported at."""
    try:
        return Evidence(graph)
    except JdlError as error:
        if has_size or not graph.input.any_size:
            raise
        for size in list(dict.fromkeys(_sizes_of_grids(graph)))[:2]:
            try:
                return _traced(_at_size(graph, size), has_size=True)
            except JdlError:
                continue
        height, width, _ = graph.input.shape
        raise ShapeError(f"{error}. That was at {width}x{height}; if it needs another size, give --size") from None


def _at_size(graph: Graph, size: Size) -> Graph:
    return graph.replace(input=graph.input._replace(shape=(*size, graph.input.shape[2]), any_size=False))


def _sizes_of_grids(graph: Graph) -> Iterator[Size]:
    """The input sizes that the largest constant grids would have at stride 8, or at strides 8, 16 and 32 together."""
    for array in sorted(graph.constants.values(), key=np.size, reverse=True):
        match array.shape:
            case (1, _, height, width, 2):
                yield 8 * height, 8 * width
            case (1, 2, cells) | (1, cells, 2) | (cells, 2) if cells == 21 * (side := math.isqrt(cells // 21)) ** 2:
                yield 32 * side, 32 * side


def is_rightly_fed(front: Front, family: str, spec: DetectorSpec) -> bool:
    """Training leaves the first convolution's outputs near 1, so pixels at another scale show there."""
    bounds = family_named(family).deviation
    return bounds is None or (deviation := front.deviation(spec)) is None or bounds[0] <= deviation <= bounds[1]
