"""Seeded COCO annotations and noisy detections. Run it where pycocotools is installed to print its scores of them."""

import json
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

import jdl

# The mAP, and that at 0.5 and at 0.75, from pycocotools 2.0.11.
PYCOCOTOOLS = {
    "segment": [0.5740777944146516, 0.9306521277127714, 0.6347907394426078],
    "pose": [0.38703348087915745, 0.6913687404604106, 0.34527955338656374],
}

HEIGHT, WIDTH = 120, 170
SIDES = [
    f"{side}_{part}" for part in "eye ear shoulder elbow wrist hip knee ankle".split() for side in ("left", "right")
]
CROWD = {"size": [HEIGHT, WIDTH], "counts": [HEIGHT * 10, HEIGHT * 40, HEIGHT * (WIDTH - 50)]}


def write(folder, task):
    """Returns the annotations' path, and each image's detections."""
    random = np.random.default_rng(0)
    images, annotations, found = [], [], []
    for image in range(1, 9):
        Image.new("RGB", (WIDTH, HEIGHT)).save(folder / f"{image}.png")
        images.append({"id": image, "file_name": f"{image}.png", "width": WIDTH, "height": HEIGHT})
        rows = []
        for index in range(5):
            angles = np.sort(random.uniform(0, 2 * np.pi, 17))
            radii = random.uniform(12, 28, (17, 1))
            points = (random.uniform(30, (140, 90)) + radii * np.c_[np.cos(angles), np.sin(angles)]).round(1)
            flags = random.integers(0, 3, 17) * (index < 4)
            label = int(random.integers(2))
            entry = {"image_id": image, "category_id": label + 1, "iscrowd": 0, "area": random.uniform(700, 1500)}
            entry |= {"bbox": [*points.min(0), *np.ptp(points, axis=0)], "segmentation": [points.ravel().tolist()]}
            entry |= {"keypoints": (np.c_[points, flags] * (flags > 0)[:, None]).ravel().tolist()}
            annotations.append(entry | {"num_keypoints": int((flags > 0).sum())})
            rows += [(points + random.normal(0, spread, (17, 2)), label) for spread in random.uniform(0.3, 5, 2)]
        crowd = {"iscrowd": 1, "bbox": [10, 0, 40, HEIGHT], "segmentation": CROWD, "keypoints": [0] * 51}
        annotations += [annotations[-1] | crowd] * (image % 3 == 0)
        found.append(_detections(rows, task, random))
    categories = [{"id": at, "name": name, "keypoints": ["nose", *SIDES]} for at, name in enumerate("ab", 1)]
    annotations = [entry | {"id": at} for at, entry in enumerate(annotations, 1)]
    content = {"info": {}, "images": images, "categories": categories, "annotations": annotations}
    (folder / "annotations.json").write_text(json.dumps(content))
    return folder / "annotations.json", found


def _detections(rows, task, random):
    points, labels = map(np.array, zip(*rows, strict=True))
    masks = [Image.new("1", (WIDTH, HEIGHT)) for _ in points]
    for mask, outline in zip(masks, points, strict=True):
        ImageDraw.Draw(mask).polygon((outline - 0.5).ravel().tolist(), 1)
    shapes = {"mask": np.array(masks)} if task == "segment" else {"keypoints": points.astype(np.float32)}
    return jdl.Detections(np.c_[points.min(1), points.max(1)], random.uniform(0.1, 1, len(rows)), labels, **shapes)


def _pycocotools_scores(task):
    from pycocotools import coco, cocoeval, mask

    with tempfile.TemporaryDirectory() as folder:
        path, found = write(Path(folder), task)
        truths = coco.COCO(path)
    results = []
    for image, each in enumerate(found, 1):
        for at in range(len(each)):
            result = {"image_id": image, "category_id": int(each.class_id[at]) + 1, "score": each.confidence[at]}
            if task == "segment":
                results.append(result | {"segmentation": mask.encode(np.asfortranarray(each.mask[at], np.uint8))})
            else:
                results.append(result | {"keypoints": np.c_[each.keypoints[at], np.ones(17)].ravel().tolist()})
    evaluator = cocoeval.COCOeval(truths, truths.loadRes(results), "segm" if task == "segment" else "keypoints")
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    return evaluator.stats[:3].tolist()


if __name__ == "__main__":
    print({task: _pycocotools_scores(task) for task in ("segment", "pose")})
