"""The ONNX file of a run's best model, in the layout that the programs of its family read."""

from pathlib import Path

from flax import nnx

from jdl import yolo
from jdl._base.detector import conventions
from jdl._base.errors import JdlError, warn
from jdl._base.files import writing
from jdl._graph.onnx_builder import OnnxGraph
from jdl._graph.tracing import trace
from jdl._imported.families.ultralytics import InUltralyticsLayout, metadata_of
from jdl._imported.model import ImportedModel
from jdl._imported.writing import as_onnx, filled_metadata
from jdl._tasks.anchor_free import AnchorFreeDecoder
from jdl.export.file import serialize
from jdl.export.translation import translated
from jdl.export.verification import Verifier, random_images


def write_best_onnx(model: nnx.Module, path: Path) -> None:
    """Does nothing for a model whose family has no layout. A failed check only warns, so that no run is lost."""
    (model := nnx.clone(model)).eval()
    try:
        if isinstance(model, ImportedModel):
            graph = _of_imported(model)
        elif isinstance(model, yolo.YOLOv8 | yolo.YOLO11 | yolo.YOLO26) and isinstance(
            decode := model.detector_spec.decode, AnchorFreeDecoder
        ):
            graph = _of_network(model, decode)
        else:
            return
        data = serialize(graph)
    except JdlError as error:
        warn(str(path), f"was not written, as {error}. The run's other files are whole")
        return
    with writing(path) as file:
        file.write(data)


def _of_imported(model: ImportedModel) -> OnnxGraph:
    graph = as_onnx(model.graph(), model.class_names)
    x = random_images(graph.input.batch or 2, graph.input.shape, model.detector_spec)
    Verifier(model, x, keeps_layout=True, channels_last=graph.input.channels_last).check(graph)
    return graph


def _of_network(model: yolo.YOLOv8 | yolo.YOLO11 | yolo.YOLO26, decode: AnchorFreeDecoder) -> OnnxGraph:
    spec = model.detector_spec
    module = InUltralyticsLayout(model, decode.head)
    plan = trace(module, (1, *spec.input_shape))
    graph = translated(plan, ["output0", "output1"][: len(plan.outputs)], image="images")
    Verifier(module, random_images(1, spec.input_shape, spec)).check(graph)
    facts = conventions(spec) | {"family": "ultralytics"}
    metadata = metadata_of(decode.head) | {"channels": str(spec.input_shape[2]), "end2end": str(decode.head.one_to_one)}
    return graph.replace(metadata=filled_metadata(metadata, facts, model.class_names))
