"""Saves scenes as a data set."""

import io
from pathlib import Path

import numpy as np
from PIL import Image

from jdl._base.files import PathLike, writing_folder
from jdl.demo._scenes import NAMES, scene


def write_scenes(folder: PathLike, count: int, *, first_seed: int = 0) -> None:
    """Writes scenes into a new folder, as YOLO's images/ and labels/. Every tenth is in the split "val".

    Args:
        folder: a new or empty folder.
        count: the number of scenes.
        first_seed: the first scene's seed. The others count up from it.

    Example:
        >>> jdl.demo.write_scenes(tmp_path / "scenes", 10)
        >>> len(jdl.data.load(tmp_path / "scenes", split="train"))
        9
    """
    with writing_folder(folder) as partial:
        for index in range(count):
            _write(first_seed + index, partial, "val" if index % 10 == 9 else "train")
        (partial / "classes.txt").write_text("".join(f"{name}\n" for name in NAMES))


def _write(seed: int, folder: Path, split: str) -> None:
    example = scene(seed)
    image, labels = (folder / kind / split for kind in ("images", "labels"))
    for each in (image, labels):
        each.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.asarray(example.image)).save(jpeg := io.BytesIO(), "JPEG", quality=95)
    (image / f"{seed}.jpg").write_bytes(jpeg.getvalue())  # Pillow would overlook a write that falls short.
    near = example.boxes[:, :2]
    far = example.boxes[:, 2:]
    np.savetxt(labels / f"{seed}.txt", np.c_[example.labels, (near + far) / 2, far - near], "%d" + " %.6f" * 4)
