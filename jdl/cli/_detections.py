"""Prints detections."""

import collections
import json
from typing import Any

import jdl
from jdl._base.errors import counted
from jdl.cli._terminal import printable, table


def rows_of(found: "jdl.Detections") -> list[dict[str, Any]]:
    return [
        {
            "class_id": class_id,
            "name": str(class_id) if found.names is None else found.names[class_id],
            # Through str, so that a float32 prints with its own digits and no more.
            "score": float(str(score)),
            "box": [float(str(corner)) for corner in box],
        }
        for class_id, score, box in zip(found.class_id.tolist(), found.confidence, found.xyxy, strict=True)
    ]


def as_json(image: str, found: "jdl.Detections", frame: int | None = None) -> str:
    return json.dumps({"image": image, **({} if frame is None else {"frame": frame}), "detections": rows_of(found)})


def as_text(image: str, found: "jdl.Detections", frame: int | None = None) -> str:
    """A table for an image. A video has many frames, so each gets one line."""
    rows = rows_of(found)
    count = counted(len(found), "detection") if len(found) else "no detections"
    if frame is not None:
        classes = collections.Counter(row["name"] for row in rows).most_common()
        return printable(f"{image}, frame {frame}: {', '.join(f'{n} {name}' for name, n in classes) or count}")
    cells = [[row["name"], f"{row['score']:.3f}", *map(round, row["box"])] for row in rows]
    lines = [table(["class", "score", "x1", "y1", "x2", "y2"], cells, "lrrrrr", "  ")] if cells else []
    return "\n".join([f"{printable(image)}: {count}", *lines])
