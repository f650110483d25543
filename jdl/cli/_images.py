"""Finds the images that a command is given, and names and writes their annotated copies."""

import collections
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jdl._base.errors import JdlError, counted, some
from jdl._base.files import writing
from jdl._images.video import is_video
from jdl.cli._terminal import report, say

# It marks the files that jdl may replace: as an image's comment, and in a box at the end of a video.
MARK = b"Annotated by jdl"
_LABEL_SUFFIXES = (".txt", ".xml", ".json")


def expand(arguments: Sequence[str]) -> tuple[list[str], bool]:
    """Replaces each folder by the images directly in it. Also says whether every folder had some."""
    from jdl._images.reading import SUFFIXES

    images = []
    complete = True
    for argument in arguments:
        try:
            entries = sorted(path for path in Path(argument).iterdir() if not path.name.startswith("."))
        except OSError:  # a file, or something that will be reported when it is read
            images.append(argument)
            continue
        found = [path for path in entries if path.suffix.lower() in SUFFIXES]
        known = {*found, *(path.with_suffix(suffix) for path in found for suffix in _LABEL_SUFFIXES)}
        if not found:
            report("error", f"{argument}: no images in this folder (videos and folders in it must be named)")
        elif others := [path for path in entries if path not in known]:
            report("warning", f"{argument}: passed over {_kinds(others)}: {some([path.name for path in others])}")
        images += map(str, found)
        complete &= bool(found)
    return images, complete


def _kinds(paths: Sequence[Path]) -> str:
    kinds = collections.Counter(
        "folder" if path.is_dir() else "video" if is_video(str(path)) else "other file" for path in paths
    )
    return ", ".join(counted(count, kind) for kind, count in kinds.items())


def output_paths(images: Sequence[str], folder: Path) -> list[Path]:
    """One name for each image, all different. Only jdl's own earlier copies may be replaced."""
    taken = set[str]()
    uses = collections.Counter[str]()
    paths = []
    for image in map(Path, images):
        suffix = image.suffix if image.suffix.lower() in (".jpg", ".jpeg", ".png") else ".png"
        suffix = ".mp4" if is_video(str(image)) else suffix
        name = plain = image.stem + suffix
        while name.casefold() in taken:
            uses[plain.casefold()] += 1
            name = f"{image.stem}-{uses[plain.casefold()] + 1}{suffix}"
        taken.add(name.casefold())
        paths.append(folder / name)
    if existing := [path for path in paths if path.exists()]:
        originals = {Path(image).resolve() for image in images}
        if kept := [path for path in existing if path.resolve() in originals or not _is_marked(path)]:
            raise JdlError(
                f"--out would write over {some(kept)}, which jdl reads or has not marked as its own copy. "
                "Choose another folder, or delete what you no longer need"
            )
        say(f"Replacing {counted(len(existing), 'annotated file')} in {folder}")
    make_folder(folder)
    return paths


def _is_marked(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        if is_video(str(path)):
            file.seek(max(path.stat().st_size - len(MARK), 0))
        return MARK in file.read(128)


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise JdlError(f"{folder}: cannot make this folder: {error.strerror}") from None


def save(image: Any, path: Path) -> None:
    from PIL.PngImagePlugin import PngInfo

    text = PngInfo()
    text.add_text("Comment", MARK)
    with writing(path) as file:
        if path.suffix.lower() in (".jpg", ".jpeg"):
            image.save(file, "JPEG", quality=92, comment=MARK)
        else:
            image.save(file, "PNG", pnginfo=text)
