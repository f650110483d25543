"""Fills a section's dataclass from its lines. Every key is read, known to be harmless, or reported."""

import dataclasses
import functools
import re
import types
import typing
from typing import Any, Literal, TypeVar

from jdl._backend.activations import activation_hint, activation_named
from jdl._base.errors import closest, quoted, suggestion
from jdl.darknet._section import ActivationName, Section
from jdl.darknet._syntax import CfgBlock, Entry, darknet_spelling

S = TypeVar("S", bound=Section)

_NUMBER = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?", re.ASCII)
_MAX_NUMBER = 2**31 - 1
_ALEXEYAB_ONLY = re.compile("swish|mish|hard_mish|gelu|relu6|revleaky|normalize_channels")
_NOT_IN_DARKNET = ("hard_swish", "hard_sigmoid")


@functools.cache
def fields_by_key(kind: type[Section]) -> dict[str, tuple[dataclasses.Field, Any]]:
    """A field named after a Python keyword, like `from_`, drops its underscore in the cfg."""
    hints = typing.get_type_hints(kind)
    return {field.name.rstrip("_").lower(): (field, hints[field.name]) for field in dataclasses.fields(kind)}


def read_section(kind: type[S], block: CfgBlock, dialect: str) -> S:
    fields = fields_by_key(typing.cast(type, kind))
    entries = _first_of_each_key(block)
    values = {}
    for key, entry in entries.items():
        if key in kind.unsupported_keys:
            if entry.value != "0":
                raise entry.line.error(f"{key} changes what [{block.name}] computes, and jdl does not support it")
        elif key in fields:
            field, hint = fields[key]
            values[field.name] = _convert(entry, hint)
            _check_field(entry, field, values[field.name], dialect)
            if hint is ActivationName and dialect == "pjreddie" and _ALEXEYAB_ONLY.match(name := values[field.name]):
                entry.line.warn(
                    f"pjreddie's Darknet would run relu for {name}, which only alexeyab's has; jdl does not"
                )
        elif key not in kind.ignored_keys:
            _report_unknown(entry, block, unset=[name for name in fields if name not in entries])
    for key, (field, _) in fields.items():
        if field.name not in values and field.default is field.default_factory is dataclasses.MISSING:
            raise block.line.error(f"[{block.name}] needs {key}=")
    return kind(**values)


def _first_of_each_key(block: CfgBlock) -> dict[str, Entry]:
    entries: dict[str, Entry] = {}
    for entry in block.entries:
        key = entry.key.lower()
        if not entry.value:
            entry.line.warn(f"{entry.key}= has no value and is dropped, as in Darknet")
        elif key not in entries:
            entries[key] = entry
            if entry.key != (spelling := darknet_spelling(key)):
                entry.line.warn(f"Darknet would ignore {entry.key!r} for its letter case; jdl reads {spelling!r}")
        elif entry.value != entries[key].value:
            first = entries[key]
            entry.line.warn(f"{key} is set again; as in Darknet, {first.value} from line {first.line.number} wins")
    return entries


def _report_unknown(entry: Entry, block: CfgBlock, unset: list[str]) -> None:
    message = f"[{block.name}] has no key {quoted(entry.key)}"
    if meant := closest(entry.key.lower(), unset, cutoff=0.74):
        raise entry.line.error(f"{message}; did you mean {meant!r}? Darknet ignores the line: delete it to do so too")
    entry.line.warn(f"{message}; it is ignored, as in Darknet")


def _check_field(entry: Entry, field: dataclasses.Field, value: Any, dialect: str) -> None:
    owner = field.metadata.get("dialect", dialect)
    minimum = field.metadata.get("minimum")
    if owner != dialect and value != field.default:
        raise entry.line.error(
            f"only {owner}'s Darknet reads {entry.key}; load this cfg with dialect={owner!r} "
            f"(--dialect {owner}), or delete the line"
        )
    if minimum is not None and value < minimum:
        raise entry.line.error(f"{entry.key} must be at least {minimum}, not {value}")
    if (maximum := field.metadata.get("maximum")) is not None and value > maximum:
        raise entry.line.error(f"{entry.key}={value} is over the limit of {maximum}")


def _convert(entry: Entry, hint: Any) -> Any:
    origin = typing.get_origin(hint)
    arguments = typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        return _convert(entry, next(each for each in arguments if each is not type(None)))
    if origin is tuple:
        return _list(entry, arguments[0])
    if origin is Literal:
        return _name(entry, arguments)
    if hint is ActivationName:
        return _activation(entry)
    if hint is str:
        return entry.value
    if hint in (int, float, bool):
        return _number(entry, entry.value, hint)
    raise TypeError(f"the key {entry.key} is declared as {hint}, which a cfg cannot hold")


def _name(entry: Entry, choices: tuple[str, ...]) -> str:
    name = entry.value.lower()
    if name not in choices:
        raise entry.line.error(f"unknown {entry.key} {quoted(entry.value)}; {suggestion(name, choices)}")
    if name != entry.value or entry.comment:
        entry.line.warn(f"Darknet would not know {quoted(entry.value + entry.comment)}; jdl reads {name}")
    return name


def _activation(entry: Entry) -> str:
    name = activation_named(entry.value)
    if name is None:
        raise entry.line.error(f"unknown {entry.key} {quoted(entry.value)}; {activation_hint(entry.value)}")
    if entry.comment and name != "relu":
        # Weights trained with this cfg learned Darknet's reading, so that is the one to follow.
        entry.line.warn(
            f"Darknet takes the comment for part of the name, and so runs relu instead of {name}. "
            f"jdl does the same: move the comment to a line of its own to get {name}"
        )
        return "relu"
    if name != entry.value or name in _NOT_IN_DARKNET:
        meaning = "relie, with a slope of 0.01 (leaky has 0.1)" if name == "relie" else name
        entry.line.warn(f"Darknet would not know {quoted(entry.value)}, and would run relu; jdl reads {meaning}")
    return name


def _list(entry: Entry, item: type) -> tuple[Any, ...]:
    # Darknet counts the commas of these lists, and reads 0 where there is no number.
    if entry.key.lower() != "anchors" and (entry.value.endswith(",") or "," in entry.comment):
        entry.line.warn(f"Darknet would add a 0 to {entry.key} for the comma at the end of this line; jdl does not")
    return tuple(_number(entry, text, item) for text in entry.value.removesuffix(",").split(","))


def _number(entry: Entry, text: str, kind: type) -> Any:
    if re.fullmatch(r"[+-]?\d*,\d+", text):
        cure = f"write {text.replace(',', '.')}" if kind is float else "it takes one whole number"
        raise entry.line.error(f"{entry.key}={text} has a comma, where Darknet stops reading; {cure}")
    if not _NUMBER.fullmatch(text.removesuffix(",")):
        raise entry.line.error(f"{entry.key} must be a number, not {quoted(text)}")
    value = float(text.removesuffix(","))
    if abs(value) > _MAX_NUMBER:
        raise entry.line.error(f"{entry.key}={quoted(text)} is too large")
    if kind is float:
        return value
    if "e" in text.lower():
        raise entry.line.error(f"{entry.key} must be a plain whole number, not {quoted(text)}")
    if value != int(value):
        entry.line.warn(f"{entry.key}={text} is read as {int(value)}, as in Darknet")
    return kind(int(value))
