"""From an ONNX file to a model."""

from jdl._base.detector import count_classes
from jdl._base.errors import JdlError
from jdl._imported import interfaces  # noqa: F401, as it registers the model
from jdl._imported.model import ImportedModel
from jdl._imported.rounding import with_usable_scores
from jdl._imported.simplifying import simplified
from jdl._modules.submodules import layers_of
from jdl.onnx._compounds import without_compounds
from jdl.onnx._cutting import without_nms
from jdl.onnx._file import read_model
from jdl.onnx._metadata import facts_of
from jdl.onnx._quantized import with_rounded_floats
from jdl.onnx._reading import check_supported, graph_of
from jdl.onnx._reference import OnnxNodes


class OnnxModel(ImportedModel):
    """A model whose file ONNX Runtime can run too."""


layers_of.register(OnnxModel, OnnxNodes)


def load_onnx(path: str, family: str | None = None) -> OnnxModel:
    proto = read_model(path)
    metadata = {each.key: each.value for each in proto.metadata_props if isinstance(each.value, str)}
    facts = facts_of(path, metadata, [each.dim_value for each in proto.graph.output[0].type.tensor_type.shape.dim])
    own = facts.convention.get("family")
    if family is not None and "refusal" in facts.convention:
        raise JdlError(f"{path}: {facts.convention['refusal']}")
    if family is not None and own not in (None, family):
        raise JdlError(
            f"{path}: its metadata says that its convention is {own!r}, and not {family!r}; leave the family out"
        )
    convention = facts.convention | ({"family": family} if family else {})
    graph = graph_of(proto, path, facts.size).replace(convention=convention)
    graph = without_nms(with_rounded_floats(without_compounds(graph)))
    check_supported(graph)
    graph = with_usable_scores(simplified(graph))
    model = OnnxModel(graph, facts.names or (("background", "face") if family == "ultraface" else None))
    if (spec := model.detector_spec) is not None:
        _check_spec(path, model, count_classes(model, spec) + spec.background, has_own_names=facts.names is not None)
    return model


def _check_spec(path: str, model: OnnxModel, classes: int, has_own_names: bool) -> None:
    assert model.detector_spec is not None
    channels = model.input_shape[2]
    for each in (model.detector_spec.mean, model.detector_spec.std):
        if isinstance(each, tuple) and len(each) not in (1, channels):
            raise JdlError(f"{path}: its input has {channels} channels, and its convention is for {len(each)}")
    if model.class_names is not None and len(model.class_names) != classes:
        if has_own_names:
            raise JdlError(f"{path}: its metadata has {len(model.class_names)} names, but it has {classes} classes")
        model.class_names = None
