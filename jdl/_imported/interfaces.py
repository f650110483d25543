"""Registers imported models with the interfaces through which the rest of jdl uses a model."""

from collections.abc import Mapping
from typing import Any

from jdl._base.detector import conventions
from jdl._base.errors import WeightsError, warn
from jdl._imported.convention import Convention
from jdl._imported.layers import Nodes
from jdl._imported.model import ImportedModel
from jdl._imported.storing import from_json, to_json
from jdl._imported.training import TrainableGraph
from jdl._modules.submodules import layers_of
from jdl._modules.tensors import architecture_of, same_structure
from jdl._modules.trainable import trainable

layers_of.register(ImportedModel, Nodes)
trainable.register(ImportedModel, TrainableGraph)


@architecture_of.register
def _architecture(model: ImportedModel) -> dict[str, Any] | None:
    graph = model.program.graph
    fresh = ImportedModel(graph)
    if not same_structure(model.layers, fresh.layers):
        return None
    spec = model.detector_spec
    if spec is not None and fresh.detector_spec is not None and spec.decode == fresh.detector_spec.decode:
        fields = conventions(spec)
        given = graph.input._replace(shape=tuple(fields.pop("input_shape")))
        graph = graph.replace(input=given, convention=graph.convention.replace(spec=fields))
    elif spec is not None:
        warn(graph.path, "its detector_spec has a function of your own, which is not saved; set it again after loading")
        graph = graph.replace(
            convention=Convention(refusal="had a detector_spec of your own; set it again after loading")
        )
    return {"kind": "Graph", "graph": to_json(graph, model.program.weights)}


def rebuilt(path: str, stored: Mapping[str, Any]) -> ImportedModel:
    """The model of a graph that the file holds, with weights that are still to be filled."""
    try:
        return ImportedModel(from_json(stored, path))
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        cause = str(error).removeprefix(path).lstrip(":, ")
        raise WeightsError(f"{path}: its description of the model cannot be used: {cause}") from None
