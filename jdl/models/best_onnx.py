"""The ONNX file of a run's best model, in the layout that the programs of its family read."""

from pathlib import Path

from flax import nnx

from jdl._base.errors import JdlError, warn
from jdl._base.files import writing
from jdl._graph.onnx_builder import OnnxGraph
from jdl._imported.model import ImportedModel
from jdl._imported.writing import as_onnx
from jdl.export.file import serialize
from jdl.export.verification import Verifier, random_images


def write_best_onnx(model: nnx.Module, path: Path) -> None:
    """Does nothing for a model whose family has no layout. A failed check only warns, so that no run is lost."""
    (model := nnx.clone(model)).eval()
    try:
        if isinstance(model, ImportedModel):
            graph = _of_imported(model)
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
