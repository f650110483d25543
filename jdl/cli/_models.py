"""The arguments that give a command its model: any source of `jdl.load`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import click

from jdl._base.errors import CfgError, JdlError
from jdl.models.catalogue import NAMES
from jdl.models.sources import Files, files_of, holds_weights

NAMES_HELP = f"A NAME is one of {', '.join(NAMES)}."
MODEL_HELP = f"{NAMES_HELP} A run's folder, or a .safetensors or .npz file, can stand in its place."


class Model(NamedTuple):
    """A model as the command line names it. Nothing is downloaded until it is needed."""

    source: str
    weights: str | None

    def files(self) -> Files:
        return files_of(self.source, self.weights)

    def load(self, dialect: str) -> Any:
        """Loads it without class names, so that a faulty list does not stop a command that needs none."""
        from jdl.models.loading import from_files

        return from_files(self.files()._replace(names=None), dialect)

    def detector(self, names: str | None, dialect: str) -> Any:
        """Loads it as a detector, with the class names in the file `names`, or else its own."""
        from jdl.models.loading import load

        model = load(self.source, self.weights, dialect=dialect, names=names)
        if model.detector_spec is None:
            raise CfgError(f"{self.source}: has no [yolo], [region] or other detection head")
        return model


def model_and(rest: str = "", *, needs_weights: bool = True) -> Callable[[Any], Any]:
    """Declares `arguments`: a `Model`, followed by the argument `rest`, if any. With "..." there may be several."""
    usage = f"(NAME | CFG {'WEIGHTS' if needs_weights else '[WEIGHTS]'}) {rest}".rstrip()

    def split(_context: click.Context, _argument: click.Parameter, given: Sequence[str]) -> tuple[Any, ...]:
        first, *others = given
        is_whole = holds_weights(first)
        if is_whole and others and others[0].endswith(".weights"):
            files_of(first, others[0])  # refuses them
        has_weights = not is_whole and (needs_weights or len(others) > bool(rest))
        weights = others.pop(0) if has_weights and others else None
        fits = len(others) == bool(rest) or (others and rest.endswith("..."))
        if not fits or (others and not weights and others[0].endswith(".weights")):  # what follows them was left out
            raise JdlError(f"the arguments must be {usage}, where a NAME is one of {', '.join(NAMES)}")
        return Model(first, weights), *others

    return click.argument("arguments", nargs=-1, required=True, metavar=usage, callback=split)
