"""How an imported detector is fitted to a data set."""

import dataclasses

from jdl._base.detector import conventions, count_classes, require_spec
from jdl._base.errors import JdlError, counted
from jdl._base.extras import require
from jdl._imported.evidence import Evidence
from jdl._imported.families import ALL_FAMILIES, family_named
from jdl._imported.model import ImportedModel
from jdl._imported.recognition import reading_of
from jdl._imported.rounding import is_rounded, unrounded
from jdl._imported.simplifying import folded
from jdl._imported.unfolding import with_batch_norm
from jdl._modules.trainable import Refit, Trainable


class TrainableGraph(Trainable):
    model: ImportedModel

    def classes(self) -> int:
        return count_classes(self.model, require_spec("train", self.model))

    def refitted(self, refit: Refit) -> ImportedModel:
        spec = require_spec("train", self.model)
        graph = self.model.graph()
        for library in ("onnx", "onnxruntime"):  # best.onnx needs them, and the end of a run is too late to say so.
            require(library, "export")
        if refit.anchors == "fit":
            raise JdlError("train: anchors='fit' needs a Darknet network")
        if spec.loss is not None and not graph.logits:  # the user's own
            if refit.input_size not in (None, graph.input.shape[:2]) and not graph.input.any_size:
                raise JdlError(f"train: {graph.path} is made for one input size, and jdl cannot refit its head")
            return super().refitted(refit)
        family = graph.convention.family
        if family is None or (refitting := family_named(family).refitting) is None:
            able = ", ".join(name for name in ALL_FAMILIES if family_named(name).refitting)
            raise JdlError(
                f"{graph.path}: jdl can refit the heads of the families {able}, but not that of "
                f"{repr(family) if family else 'this file'}. In Python, give its detector_spec a loss"
            )
        if is_rounded(graph):
            graph = unrounded(graph)
            refit.log("The file's rounding to integers is left out, so the model trains and is saved in float32")
        fields = conventions(spec)
        height, width = refit.input_size or spec.input_shape[:2]
        del fields["input_shape"]
        graph = graph.replace(convention=graph.convention.replace(spec=fields))
        evidence = Evidence(graph)
        decode = reading_of(family, evidence).decode
        has_own_loss = spec.loss is not None and spec.loss != refitting.loss(evidence, decode)
        if has_own_loss and refit.task != spec.task:
            raise JdlError(
                f"train: the model's own loss is for the task {spec.task!r}; refit it first, and then set it"
            )
        graph = folded(refitting.refitted(evidence, decode, refit, (height, width)))
        graph, count = with_batch_norm(graph, refit.inputs(spec, (height, width)))
        if count:
            refit.log(f"Put batch norm back into {counted(count, 'convolution')}")
        model = ImportedModel(graph)
        if has_own_loss:
            model.detector_spec = dataclasses.replace(require_spec("train", model), loss=spec.loss)
        return model
