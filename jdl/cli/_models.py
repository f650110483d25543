"""The arguments that give a command its model: a published one's name, or a cfg and its weights."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import click

import jdl
from jdl._base.errors import closest
from jdl.models._catalogue import NAMES

NAMES_HELP = f"A NAME is one of {', '.join(NAMES)}."


class Model(NamedTuple):
    """As it was given. Nothing is downloaded until `files` is called."""

    first: str
    weights: str | None
    by_name: bool

    def files(self) -> tuple[str, str | None, Path | None]:
        """The cfg, any weights, and any class names that go with them."""
        if self.by_name:
            cfg, weights, names = jdl.fetch(self.first)
            return str(cfg), str(weights), names
        return self.first, self.weights, _names_of_run(Path(self.weights)) if self.weights else None

    def detector(self, names: str | None, dialect: str) -> "jdl.darknet.Network":
        """With the class names in the file `names`, or else its own."""
        cfg, weights, own_names = self.files()
        network = jdl.darknet.load(cfg, weights, dialect=dialect)
        if network.detector_spec is None:
            raise jdl.CfgError(f"{cfg}: has no [yolo], [region] or other detection head")
        if file := names or own_names:
            network.class_names = tuple(jdl.darknet.read_names(file, network.classes))
        return network


def model_and(rest: str = "", *, needs_weights: bool = True) -> Callable[[Any], Any]:
    """Declares `arguments`: a `Model`, followed by the argument `rest`, if any. With "..." there may be several."""
    usage = f"(NAME | CFG {'WEIGHTS' if needs_weights else '[WEIGHTS]'}) {rest}".rstrip()

    def split(_context: click.Context, _argument: click.Parameter, given: Sequence[str]) -> tuple[Any, ...]:
        first, *others = given
        by_name = _is_name(first)
        if by_name and others and others[0].endswith(".weights"):
            raise jdl.JdlError(f"{first} has weights of its own; to use {others[0]}, give the path of its cfg first")
        has_weights = not by_name and (needs_weights or len(others) > bool(rest))
        weights = others.pop(0) if has_weights and others else None
        fits = len(others) == bool(rest) or (others and rest.endswith("..."))
        if not fits or (others and not weights and others[0].endswith(".weights")):  # what follows them was left out
            raise jdl.JdlError(f"the arguments must be {usage}, where a NAME is one of {', '.join(NAMES)}")
        return Model(first, weights, by_name), *others

    return click.argument("arguments", nargs=-1, required=True, metavar=usage, callback=split)


def _is_name(text: str) -> bool:
    """A near miss counts, so that it gets a suggestion."""
    return not (text.endswith(".cfg") or _is_file(text)) and closest(text, NAMES) is not None


def _names_of_run(weights: Path) -> Path | None:
    """The class names that `jdl train` wrote beside these weights, if it did."""
    names = weights.parent / "names.txt"
    return names if weights.name in ("best.weights", "last.weights") and _is_file(names) else None


def _is_file(path: str | Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 - pathlib's raises for a path that is too long or out of reach
