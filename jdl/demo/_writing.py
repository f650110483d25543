"""Saves scenes as a data set."""

import io
from pathlib import Path

import numpy as np
from PIL import Image

from jdl._base.files import PathLike, writing_folder
from jdl._tasks import task_named
from jdl.data import objects_of
from jdl.demo._scenes import NAMES, SKELETON, scene


def write_scenes(folder: PathLike, count: int, *, first_seed: int = 0, task: str = "detect") -> None:
    """Writes scenes into a new folder, as YOLO's images/ and labels/. Every tenth is in the split "val".

    Args:
        folder: a new or empty folder.
        count: the number of scenes.
        first_seed: the first scene's seed. The others count up from it.
        task: the labels to write, as in `scene`.

    Example:
        >>> jdl.demo.write_scenes(tmp_path / "scenes", 10)
        >>> len(jdl.data.load(tmp_path / "scenes", split="train"))
        9
    """
    with writing_folder(folder) as partial:
        for index in range(count):
            _write(first_seed + index, partial, "val" if index % 10 == 9 else "train", task)
        (partial / "classes.txt").write_text("".join(f"{name}\n" for name in NAMES))
        if task == "pose":
            splits = "train: images/train\n" + "val: images/val\n" * (count >= 10)
            points = f"kpt_shape: [{SKELETON.points}, 2]\nflip_idx: {list(SKELETON.flip or ())}\n"
            (partial / "data.yaml").write_text(f"{splits}{points}names: [{', '.join(NAMES)}]\n")


def _write(seed: int, folder: Path, split: str, task: str) -> None:
    example = scene(seed, task)
    image, labels = (folder / kind / split for kind in ("images", "labels"))
    for each in (image, labels):
        each.mkdir(parents=True, exist_ok=True)
    pixels = np.asarray(example.image)
    Image.fromarray(pixels).save(jpeg := io.BytesIO(), "JPEG", quality=95)
    (image / f"{seed}.jpg").write_bytes(jpeg.getvalue())  # Pillow would overlook a write that falls short.
    size = pixels.shape[0], pixels.shape[1]
    objects = objects_of(example, task_named(task, SKELETON), size)
    if example.keypoints is not None:
        objects = objects.replace(shapes=objects.shapes[..., :2])
    rows = zip(objects.labels, objects.task.to_lines(objects, size), strict=True)
    lines = (f"{label} {' '.join(f'{value:.6f}' for value in values)}\n" for label, values in rows)
    (labels / f"{seed}.txt").write_text("".join(lines))
