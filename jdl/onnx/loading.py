"""From an ONNX file to a model."""

from jdl._imported.model import ImportedModel
from jdl._imported.opening import opened
from jdl._imported.options import UserConvention
from jdl._imported.rounding import with_usable_scores
from jdl._imported.simplifying import simplified
from jdl._modules.submodules import layers_of
from jdl.onnx._compounds import without_compounds
from jdl.onnx._cutting import without_nms
from jdl.onnx._file import read_model
from jdl.onnx._metadata import facts_of
from jdl.onnx._quantized import with_rounded_floats
from jdl.onnx._reading import check_supported, graph_of, size_inputs
from jdl.onnx._reference import OnnxNodes


class OnnxModel(ImportedModel):
    """A model whose file ONNX Runtime can run too."""


layers_of.register(OnnxModel, OnnxNodes)


def load_onnx(path: str, user: UserConvention) -> OnnxModel:
    proto = read_model(path)
    facts = facts_of(path, {each.key: each.value for each in proto.metadata_props if isinstance(each.value, str)})
    own = facts.convention
    size = user.size or facts.size
    convention = own.replace(family=own.family or user.family, anchors=user.anchors or own.anchors)
    graph = graph_of(proto, path, size, convention)
    graph = with_rounded_floats(without_compounds(graph))
    sizes = size_inputs(proto, graph.input).keys() & graph.constants.keys()
    graph = without_nms(graph)
    if sizes and sizes.isdisjoint(graph.constants):  # They scaled the boxes only after the NMS.
        graph = graph.replace(convention=graph.convention.replace(original_size=None))
    check_supported(graph)
    graph = with_usable_scores(simplified(graph))
    return opened(OnnxModel, graph, user, facts.names, has_size=size is not None, is_settled=own.family is not None)
