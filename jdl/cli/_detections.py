"""Prints detections."""

import collections
import json
import math

import jdl
from jdl._base.errors import counted
from jdl.cli._terminal import printable, table


def as_json(image: str, found: "jdl.Detections", frame: int | None = None) -> str:
    return json.dumps({"image": image, **({} if frame is None else {"frame": frame}), "detections": found.to_dicts()})


def as_text(image: str, found: "jdl.Detections", frame: int | None = None) -> str:
    """A table for an image. A video has many frames, so each gets one line."""
    names = [str(each) if found.names is None else found.names[each] for each in found.class_id.tolist()]
    count = counted(len(found), "detection") if len(found) else "no detections"
    if frame is not None:
        classes = collections.Counter(names).most_common()
        return printable(f"{image}, frame {frame}: {', '.join(f'{n} {name}' for name, n in classes) or count}")
    header = ["x1", "y1", "x2", "y2"]
    numbers = found.xyxy.tolist()
    if found.xywhr is not None:
        header = ["x", "y", "width", "height", "degrees"]
        numbers = [[*row[:4], math.degrees(row[4])] for row in found.xywhr.tolist()]
    if found.cropped_masks is not None:
        header.append("mask's pixels")
        numbers = [[*row, int(mask.pixels.sum())] for row, mask in zip(numbers, found.cropped_masks, strict=True)]
    rows = zip(names, found.confidence, numbers, strict=True)
    cells = [[name, f"{score:.3f}", *map(round, row)] for name, score, row in rows]
    lines = [table(["class", "score", *header], cells, "lr" + "r" * len(header), "  ")] if cells else []
    if cells and found.keypoints is not None:
        lines.append(f"  Each has {found.keypoints.shape[1]} keypoints, which --json prints and --out draws.")
    return "\n".join([f"{printable(image)}: {count}", *lines])
