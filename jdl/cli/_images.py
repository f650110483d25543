"""Finds the images that a command is given, and names and writes their annotated copies."""

import collections
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jdl._base.errors import JdlError, counted, some
from jdl._base.files import make_folder, writing
from jdl._images.video import is_video
from jdl.cli._terminal import report, say

# It marks the files that jdl may replace: as an image's comment, and in a box at the end of a video.
MARK = b"Annotated by jdl"
_LABEL_SUFFIXES = (".txt", ".xml", ".json")


class InputFile(NamedTuple):
    path: str
    name: Path  # within the folder that it was found in

    @property
    def is_video(self) -> bool:
        return is_video(self.path)


def expand(arguments: Sequence[str], recursive: bool, outputs: Sequence[Path]) -> tuple[list[InputFile], bool]:
    """Replaces each folder by its images. Also says whether every folder had some. `outputs` are not walked into."""
    from jdl._images.reading import SUFFIXES

    images = []
    complete = True
    for argument in arguments:
        try:
            entries = _entries(Path(argument), recursive, {path.resolve() for path in outputs})
        except OSError:  # a file, or something that will be reported when it is read
            images.append(InputFile(argument, Path(Path(argument).name)))
            continue
        found = [path for path in entries if path.suffix.lower() in SUFFIXES]
        known = {*found, *(path.with_suffix(suffix) for path in found for suffix in _LABEL_SUFFIXES)}
        others = [path for path in entries if path not in known]
        hint = "; --recursive searches folders" if not recursive and any(map(Path.is_dir, others)) else ""
        if not found:
            report("error", f"{argument}: no images in this folder (videos in it must be named){hint}")
        elif others:
            names = some([path.relative_to(argument) for path in others])
            report("warning", f"{argument}: passed over {_kinds(others)}: {names}{hint}")
        images += [InputFile(str(path), path.relative_to(argument)) for path in found]
        complete &= bool(found)
    return images, complete


def _entries(folder: Path, recursive: bool, outputs: set[Path]) -> list[Path]:
    """A link to a folder is not followed, since it may lead in a circle. It stays an entry, as a closed folder does."""
    entries = []
    for path in sorted(path for path in folder.iterdir() if not path.name.startswith(".")):
        is_open = recursive and path.is_dir() and not path.is_symlink() and os.access(path, os.R_OK | os.X_OK)
        entries += _entries(path, recursive, outputs) if is_open and path.resolve() not in outputs else [path]
    return entries


def _kinds(paths: Sequence[Path]) -> str:
    kinds = collections.Counter(
        "folder" if path.is_dir() else "video" if is_video(str(path)) else "other file" for path in paths
    )
    return ", ".join(counted(count, kind) for kind, count in kinds.items())


def distinct(names: Sequence[Path]) -> list[Path]:
    """Numbers the names that are taken, in any letter case."""
    taken = set[str]()
    uses = collections.Counter[str]()
    paths = []
    for plain in names:
        name = plain
        while str(name).casefold() in taken:
            uses[str(plain).casefold()] += 1
            name = plain.with_stem(f"{plain.stem}-{uses[str(plain).casefold()] + 1}")
        taken.add(str(name).casefold())
        paths.append(name)
    return paths


def _copy_name(image: InputFile) -> Path:
    suffix = image.name.suffix if image.name.suffix.lower() in (".jpg", ".jpeg", ".png") else ".png"
    return image.name.parent / (image.name.stem + (".mp4" if image.is_video else suffix))


def output_paths(images: Sequence[InputFile], folder: Path) -> list[Path]:
    """One name for each image, all different. Only jdl's own earlier copies may be replaced."""
    paths = [folder / name for name in distinct([*map(_copy_name, images)])]
    if existing := [path for path in paths if path.exists()]:
        require_replaceable(existing, images)
        say(f"Replacing {counted(len(existing), 'annotated file')} in {folder}")
    for parent in sorted({path.parent for path in paths}):
        make_folder(parent)
    return paths


def require_replaceable(paths: Sequence[Path], images: Sequence[InputFile]) -> None:
    originals = {Path(image.path).resolve() for image in images}
    if kept := [path for path in paths if path.exists() and (path.resolve() in originals or not _is_marked(path))]:
        raise JdlError(
            f"--out would write over {some(kept)}, which jdl reads or has not marked as its own copy. "
            "Choose another place, or delete what you no longer need"
        )


def _is_marked(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        if is_video(str(path)):
            file.seek(max(path.stat().st_size - len(MARK), 0))
        return MARK in file.read(128)


def save(image: Any, path: Path) -> None:
    from PIL.PngImagePlugin import PngInfo

    text = PngInfo()
    text.add_text("Comment", MARK)
    with writing(path) as file:
        if path.suffix.lower() in (".jpg", ".jpeg"):
            image.save(file, "JPEG", quality=92, comment=MARK)
        else:
            image.save(file, "PNG", pnginfo=text)
