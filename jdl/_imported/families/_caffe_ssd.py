"""The three inputs of Caffe's DetectionOutput layer."""

import math

import jax
import numpy as np

from jdl import ssd
from jdl._base.errors import JdlError
from jdl._graph.onnx_builder import Editor
from jdl._imported.columns import Decoded, Outputs
from jdl._imported.evidence import Evidence, Size, expect
from jdl._imported.family import BYTES, Family, Reading, Refitting
from jdl._imported.graph import Graph
from jdl._imported.heads import not_standard, take_filters
from jdl._imported.resizing import resized
from jdl._imported.tables import without_background
from jdl._modules.trainable import RARE_OBJECT, Refit

_MOVES = ("Concat", "Flatten", "Reshape", "Transpose")
_VARIANCES = np.array([0.1, 0.1, 0.2, 0.2], np.float32)  # those that the loss assumes


def decode(outputs: Outputs, size: Size) -> Decoded:
    codes, probabilities, table = outputs
    priors, variances = table[0].reshape(2, -1, 4)
    boxes = ssd.decode_boxes(codes.reshape(len(codes), -1, 4) * variances[None], priors, variances=(1, 1))
    return boxes, without_background(probabilities.reshape(*boxes.shape[:2], -1))


def read(evidence: Evidence) -> Reading:
    """The layer itself has said what its inputs are, so only their sizes are checked."""
    expect(len(evidence.shapes) == 3)
    codes, scores = (math.prod(shape[1:]) for shape in evidence.shapes[:2])
    expect(evidence.shapes[2][1:] == (2, codes) and codes and codes % 4 == 0)
    expect(4 * scores % codes == 0 and 4 * scores > codes)
    return Reading(decode)


def multibox(logits: Outputs, boxes: jax.Array, labels: jax.Array, size: Size) -> dict[str, jax.Array]:
    codes, class_logits, table = logits
    priors, variances = table[0].reshape(2, -1, 4)
    codes = codes.reshape(len(codes), -1, 4) * (variances / _VARIANCES[None])[None]
    return ssd.multibox_loss(codes, class_logits, priors, boxes, labels, padding_label=-1)._asdict()


def refitted(evidence: Evidence, decode: object, refit: Refit, size: Size) -> Graph:
    graph, values = evidence.graph, evidence.values
    codes, scores, priors = graph.outputs
    before = 4 * math.prod(values[scores].shape[1:]) // values[priors].shape[2]
    nodes = graph.behind([scores], lambda node: node.op == "Conv")
    squashes = [node for node in nodes if node.op not in (*_MOVES, "Conv")]
    convs = [node for node in nodes if node.op == "Conv"]
    flat = next((node for node in nodes if node.op == "Concat"), None)
    if (
        flat is None
        or [node.op for node in squashes] not in (["Softmax"], ["Sigmoid"])
        or any(len(graph.constants[conv.inputs[1]]) % before for conv in convs)
        or len(values[flat.outputs[0]].shape) != 2
        or squashes[0] in graph.behind(flat.outputs, lambda node: node.op == "Conv")
    ):
        raise not_standard(graph)
    if not graph.input.any_size and size != evidence.size:
        raise JdlError(f"train: the priors of {graph.path} are fixed, so its input size cannot change")
    if squashes[0].op == "Sigmoid":
        refit.log("The scores now come from a softmax in place of a sigmoid, since the MultiBox loss needs one")
    body = graph.replace(outputs=(codes, flat.outputs[0], priors), logits=()).pruned()
    editor = Editor(resized(body, values, size), keep_nodes=True)
    for conv in convs if refit.changes(before - 1) else ():
        if refit.keeps_any:
            take_filters(editor, conv.outputs[0], before, refit.entries(1), RARE_OBJECT)
        else:
            take_filters(editor, conv.outputs[0], before, [None, *refit.kept], [-RARE_OBJECT, *[0] * refit.classes])
    logits = editor.add("Reshape", flat.outputs[0], [0, -1, refit.classes + 1])
    editor.add("Flatten", editor.add("Softmax", logits, axis=2), axis=1, output=scores)
    return editor.finished(outputs=graph.outputs, logits=(codes, logits, priors))


FAMILY = Family(
    read,
    "codes [1, 4K], scores [1, K * classes] and priors [1, 2, 4K]",
    {**BYTES, "background": True},
    deviation=None,
    refitting=Refitting(refitted, lambda evidence, decode: multibox),
)
