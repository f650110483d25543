"""How an imported detector is fitted to a data set, and which files hold the result."""

from pathlib import Path
from typing import Any

from jdl._base.detector import conventions, count_classes
from jdl._base.errors import JdlError, counted
from jdl._base.extras import require
from jdl._imported.heads import refitted_head
from jdl._imported.model import ImportedModel
from jdl._imported.rounding import is_rounded, unrounded
from jdl._imported.unfolding import with_batch_norm
from jdl._imported.writing import write_onnx
from jdl._modules.trainable import Refit, Trainable

_FAMILIES = ("ultralytics", "yolox", "caffe_ssd")


class TrainableGraph(Trainable):
    model: ImportedModel

    def classes(self) -> int:
        if self.model.detector_spec is None:
            raise JdlError(self.model.why_no_detector or "train: the model has no detector_spec")
        return count_classes(self.model, self.model.detector_spec)

    def refitted(self, refit: Refit) -> Any:
        spec: Any = self.model.detector_spec
        graph = self.model.graph()
        require("onnx", "export")  # now, and not when the first result is written
        if refit.anchors == "fit":
            raise JdlError("train: anchors='fit' needs a Darknet network")
        if spec.loss is not None and not graph.logits:  # the user's own
            if refit.input_size not in (None, graph.input.shape[:2]) and not graph.input.any_size:
                raise JdlError(f"train: {graph.path} is made for one input size, and jdl cannot refit its head")
            return super().refitted(refit)
        if (family := graph.convention.family) not in _FAMILIES:
            raise JdlError(
                f"{graph.path}: jdl can refit the heads of Ultralytics' and YOLOX's exports and of Caffe's SSDs, but "
                f"not that of {repr(family) if family else 'this file'}. In Python, give its detector_spec a loss"
            )
        if is_rounded(graph):
            graph = unrounded(graph)
            refit.log("The file's rounding to integers is left out, so the model trains and is saved in float32")
        fields = conventions(spec)
        size = refit.input_size or tuple(fields["input_shape"][:2])
        del fields["input_shape"]
        graph = refitted_head(graph.replace(convention=graph.convention.replace(spec=fields)), refit, size)
        graph, count = with_batch_norm(graph, refit.inputs(spec, size))
        if count:
            refit.log(f"Put batch norm back into {counted(count, 'convolution')}")
        return ImportedModel(graph)

    def write(self, folder: Path, stem: str, images_seen: int) -> None:
        super().write(folder, stem, images_seen)
        if stem == "best":
            write_onnx(self.model.graph(), self.model.class_names, folder / "best.onnx")
