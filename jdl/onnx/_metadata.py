"""What an ONNX file's metadata says about its convention, its classes and its size."""

import ast
import json
import math
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

from jdl._base.choices import TASKS
from jdl._base.detector import METADATA_VERSION
from jdl._base.errors import JdlError
from jdl._imported.convention import Convention
from jdl._imported.families import ALL_FAMILIES, FAMILIES, family_named
from jdl.export.file import METADATA_KEY

MAX_LITERAL_LENGTH = 2**20


class MetadataFacts(NamedTuple):
    convention: Convention = Convention()
    names: tuple[str, ...] | None = None
    size: tuple[int, int] | None = None


def facts_of(path: str, metadata: Mapping[str, str]) -> MetadataFacts:
    """Only jdl's own entry names a family. Which family wrote other entries is for the graph to prove."""
    if METADATA_KEY in metadata:
        return _of_jdl(path, metadata[METADATA_KEY])
    if not any(family_named(name).is_named_by(metadata) for name in FAMILIES):
        return MetadataFacts()
    return MetadataFacts(
        names=_names(path, _literal(path, metadata, "names")) if "names" in metadata else None,
        size=_size(path, _literal(path, metadata, "imgsz")) if "imgsz" in metadata else None,
    )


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
    "task": lambda value: value in TASKS,
    "distance_exponent": lambda value: value is None or _is_number(value),
    "pad_to_multiple": lambda value: value is None or (isinstance(value, int) and value > 0),
    **dict.fromkeys(
        ["score_threshold", "iou_threshold"], lambda value: value is None or (_is_number(value) and 0 <= value <= 1)
    ),
    **dict.fromkeys(
        "bgr align_corners cubic area background nms best_class class_agnostic stretch_contrast".split(),
        lambda value: isinstance(value, bool),
    ),
}


def _of_jdl(path: str, text: str) -> MetadataFacts:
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
    if wrong or family not in (None, *ALL_FAMILIES):
        raise JdlError(f"{path}: the {[*wrong, 'family'][0]!r} in its metadata is not one that jdl writes")
    try:
        convention = Convention.from_json(facts | {"family": family, "spec": spec} if family else {})
    except (ValueError, TypeError, OverflowError):
        raise JdlError(f"{path}: jdl's entry in its metadata is damaged") from None
    return MetadataFacts(
        convention,
        None if facts.get("names") is None else _names(path, facts["names"]),
        None if size is None else _size(path, size),
    )
