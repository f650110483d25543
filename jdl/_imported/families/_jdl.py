"""What `jdl.export_onnx` writes: the results of the model's own decoder."""

from jdl._imported.columns import Decoded, Outputs
from jdl._imported.evidence import Evidence, Size, expect
from jdl._imported.family import Family, Reading


def decode(outputs: Outputs, size: Size) -> Decoded:
    return tuple(outputs)


def read(evidence: Evidence) -> Reading:
    """The file's metadata has said what its outputs are, so only their shapes are checked."""
    task, shapes = evidence.graph.convention.spec.get("task", "detect"), evidence.shapes
    expect([*map(len, shapes)] == [3, 3, *{"detect": [], "segment": [3, 4], "pose": [4], "obb": [3]}[task]])
    expect(shapes[0][2] == 4 and len({shape[:2] for shape in shapes[:3]}) == 1)
    expect(task == "detect" or shapes[2][-1] in {"segment": shapes[-1][-1:], "pose": (2, 3), "obb": (5,)}[task])
    return Reading(decode, {"task": task})


FAMILY = Family(read, "boxes [1, K, 4], scores [1, K, classes] and the task's own", {}, deviation=None)
