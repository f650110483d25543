"""What an ONNX file's metadata says about its convention, its classes and its size."""

import ast
import json
import math
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

from jdl._base.detector import METADATA_VERSION
from jdl._base.errors import JdlError
from jdl._base.families import FAMILIES
from jdl._imported.writing import METADATA_KEY

MAX_LITERAL_LENGTH = 2**20


class Facts(NamedTuple):
    convention: dict[str, Any]
    names: tuple[str, ...] | None = None
    size: tuple[int, int] | None = None


def facts_of(path: str, metadata: Mapping[str, str], first_output: list[int]) -> Facts:
    """`first_output` is that output's shape as the file declares it, with 0 for any length that it leaves open."""
    if METADATA_KEY in metadata:
        return _of_jdl(path, metadata[METADATA_KEY])
    if "names" not in metadata or "stride" not in metadata:
        return Facts({})
    names = _names(path, _literal(path, metadata, "names"))
    size = _size(path, _literal(path, metadata, "imgsz")) if "imgsz" in metadata else None
    if metadata.get("task", "detect") != "detect":
        refusal = f"is for the task {metadata['task']!r}, and jdl decodes only Ultralytics' detectors"
        return Facts({"refusal": refusal}, names, size)
    if "task" in metadata or first_output[1:2] == [4 + len(names)]:
        return Facts({"family": "ultralytics"}, names, size)
    # YOLOv5's exporter writes these two keys and no other.
    return Facts({"family": "yolov5"} if first_output[2:] == [5 + len(names)] else {}, names, size)


def _literal(path: str, metadata: Mapping[str, str], key: str) -> Any:
    """Parses the text, and runs none of it."""
    if len(metadata[key]) > MAX_LITERAL_LENGTH:
        raise JdlError(f"{path}: the {key!r} in its metadata is over the limit of {MAX_LITERAL_LENGTH:,} characters")
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(metadata[key])
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise JdlError(f"{path}: the {key!r} in its metadata is not a plain Python literal") from None


def _names(path: str, names: Any) -> tuple[str, ...]:
    if isinstance(names, dict) and set(names) == set(range(len(names))):
        names = [names[index] for index in range(len(names))]
    if not isinstance(names, list | tuple):
        raise JdlError(f"{path}: the names in its metadata must be a list, or a dict with the keys 0, 1 and so on")
    return tuple(map(str, names))


def _size(path: str, size: Any) -> tuple[int, int]:
    match [size, size] if isinstance(size, int) else size:
        case [int(height), int(width)]:
            return height, width
    raise JdlError(f"{path}: the size in its metadata must be a height and a width")


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) < math.inf


def _are_numbers(value: Any) -> bool:
    return all(map(_is_number, value)) if isinstance(value, list) else _is_number(value)


_SPEC = {
    "letterbox": lambda value: value in (False, True, "centred", "top_left"),
    "pad_value": _is_number,
    "mean": _are_numbers,
    "std": _are_numbers,
    "distance_exponent": lambda value: value is None or _is_number(value),
    **dict.fromkeys(
        ["bgr", "align_corners", "cubic", "background", "nms", "stretch_contrast"],
        lambda value: isinstance(value, bool),
    ),
}


def _of_jdl(path: str, text: str) -> Facts:
    try:
        facts = json.loads(text)
        version = facts["version"]
    except (ValueError, TypeError, KeyError, RecursionError):
        raise JdlError(f"{path}: jdl's entry in its metadata is damaged") from None
    if version not in range(1, METADATA_VERSION + 1):
        raise JdlError(f"{path}: its metadata has version {version!r}, and this jdl reads 1 to {METADATA_VERSION}")
    spec = {key: facts[key] for key in _SPEC if key in facts}
    family = facts.get("family") if facts.get("outputs") == "raw" else "jdl"
    size = facts["input_shape"][:2] if isinstance(facts.get("input_shape"), list) else None
    wrong = [key for key in spec if not _SPEC[key](spec[key])]
    if wrong or family not in (None, "jdl", "caffe_ssd", *FAMILIES):
        raise JdlError(f"{path}: the {[*wrong, 'family'][0]!r} in its metadata is not one that jdl writes")
    return Facts(
        {"family": family, "spec": spec, "cut": bool(facts.get("cut"))} if family else {},
        None if facts.get("names") is None else _names(path, facts["names"]),
        None if size is None else _size(path, size),
    )
