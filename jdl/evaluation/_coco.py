"""COCO's protocol, computed by faster-coco-eval."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jdl._base.extras import require
from jdl.data import Dataset
from jdl.inference import Candidates, Detections

# Darknet's `detector valid` uses these for its published figures.
MIN_SCORE = 0.001
_NMS_OVERLAP = 0.6
PROTOCOL = (
    "COCO's protocol: IoU 0.50 to 0.95, 101 recalls, the best 100 detections of each class in an image, "
    f"classes without objects left out, scores above {MIN_SCORE}, NMS at {_NMS_OVERLAP}, boxes clipped"
)
_MAX_DETECTIONS = 100


class CocoScores(NamedTuple):
    map: float
    map50: float
    map75: float
    ap: tuple[float | None, ...]
    protocol: str = PROTOCOL


def library() -> Any:
    return require("faster_coco_eval", "train")


def select(found: Candidates) -> Detections:
    """Applies NMS and keeps only the detections that COCO can count, as an image has thousands."""
    kept = found.select(MIN_SCORE, _NMS_OVERLAP)
    by_class = np.argsort(kept.class_id, kind="stable")
    classes = kept.class_id[by_class]
    best = by_class[np.arange(len(kept)) - np.searchsorted(classes, classes) < _MAX_DETECTIONS]
    return Detections(kept.xyxy[best].clip(0, 1), kept.confidence[best], kept.class_id[best])


def coco_scores(dataset: Dataset, found: Sequence[Detections]) -> CocoScores:
    truths = list[dict[str, Any]]()
    results = list[dict[str, Any]]()
    for index, (example, each) in enumerate(zip(dataset.examples, found, strict=True), 1):
        for crowd, pair in enumerate([(example.boxes, example.labels), (example.ignored, example.ignored_labels)]):
            truths += [_entry(index, box, label, iscrowd=crowd) for box, label in zip(*pair, strict=True)]
        rows = zip(each.xyxy, each.class_id, each.confidence.tolist(), strict=True)
        results += [_entry(index, box, label, score=score, iscrowd=0) for box, label, score in rows]

    def collection(entries: list[dict[str, Any]]) -> Any:
        return library().COCO(
            {
                "images": [{"id": index + 1} for index in range(len(dataset))],
                "categories": [{"id": index + 1, "name": name} for index, name in enumerate(dataset.names)],
                "annotations": [entry | {"id": index} for index, entry in enumerate(entries, 1)],
            },
            print_function=_silent,
        )

    evaluator = library().COCOeval_faster(collection(truths), collection(results), "bbox", print_function=_silent)
    evaluator.params.maxDets = [_MAX_DETECTIONS]
    evaluator.evaluate()
    evaluator.accumulate()
    precision = evaluator.eval["precision"][..., 0, -1].mean(1)  # [IoU, class], over objects of any size
    present = precision[0] >= 0
    by_overlap = precision[:, present].mean(1)
    by_class = tuple(float(each) if each >= 0 else None for each in precision.mean(0))
    return CocoScores(float(by_overlap.mean()), float(by_overlap[0]), float(by_overlap[5]), by_class)


def _entry(image: int, box: np.ndarray, label: int, **more: Any) -> dict[str, Any]:
    """Boxes stay in fractions: IoU does not change with the unit, and sizes are not reported."""
    x1, y1, x2, y2 = box.tolist()
    entry = {"image_id": image, "category_id": int(label) + 1, "bbox": [x1, y1, x2 - x1, y2 - y1]}
    return entry | {"area": (x2 - x1) * (y2 - y1)} | more


def _silent(*_: Any) -> None:
    pass
