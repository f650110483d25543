"""The arguments that give a command its model: any source of `jdl.load`."""

import functools
import os
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import click

from jdl._base.errors import CfgError, JdlError
from jdl._imported.convention import UnknownConventionError
from jdl._imported.families import FAMILIES
from jdl._imported.options import RESIZES, UserConvention, anchor_pairs
from jdl.models.catalogue import NAMES
from jdl.models.sources import WEIGHTS_SUFFIXES, ModelFiles, files_of, holds_weights

NAMES_HELP = f"A NAME is one of {', '.join(NAMES)}."
MODEL_HELP = (
    f"{NAMES_HELP} A run's folder, or a .onnx, .safetensors or .npz file, can stand in its place. "
    "Caffe's prototxt and caffemodel can stand for CFG and WEIGHTS."
)


class GivenModel(NamedTuple):
    """A model as the command line names it. Nothing is downloaded until it is needed."""

    source: str
    weights: str | None
    convention: UserConvention

    def files(self) -> ModelFiles:
        return files_of(self.source, self.weights)

    def load(self, dialect: str) -> Any:
        """Loads it without class names, so that a faulty list does not stop a command that needs none."""
        from jdl.models.loading import from_files

        return from_files(self.files()._replace(names=None), dialect, convention=self.convention)

    def named(self, names: str | None, dialect: str) -> Any:
        """Loads it with the class names in the file `names`, or else its own."""
        from jdl.models.loading import from_files

        return from_files(self.files(), dialect, names, self.convention)

    def detector(self, names: str | None, dialect: str) -> Any:
        from jdl._base.detector import info_of

        model = self.named(names, dialect)
        if reason := info_of(model).why_no_detector:
            raise UnknownConventionError(reason)
        if info_of(model).spec is None:
            raise CfgError(f"{self.source}: has no [yolo], [region] or other detection head")
        return model


def _numbers(text: str) -> tuple[float, ...]:
    try:
        return tuple(map(float, text.split(",")))
    except ValueError:
        raise click.BadParameter("write one number, or three with commas between them") from None


def _pairs(text: str) -> tuple[tuple[float, ...], ...]:
    return anchor_pairs(text.replace(",", " ").split())


def _keypoints(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d{1,4})x([23])", text)):
        raise click.BadParameter("write the number of points and their values, 2 or 3, as in 17x3")
    return int(match[1]), int(match[2])


def _remember(context: click.Context, option: click.Parameter, value: Any) -> None:
    context.meta[f"jdl.{option.name}"] = value


def _convention_options(command: Any) -> Any:
    """They are eager, so that they are known when the arguments become a `GivenModel`."""
    option = functools.partial(click.option, expose_value=False, is_eager=True, callback=_remember)
    anchors = option("--anchors", type=_pairs, metavar="W,H,...", help="Of raw YOLO maps, the finest map's first.")
    declared = {each.name for each in vars(command).get("__click_params__", ())}
    for declare in (
        option(
            "--build",
            metavar="MODULE:FUNCTION",
            help="Builds your own architecture, for a run's or a .safetensors file's weights.",
        ),
        option("--keypoints", type=_keypoints, metavar="PxD", help="The points of a pose network's state dict."),
        *([] if "anchors" in declared else [anchors]),  # Training has its own.
        option("--pad", type=click.FloatRange(0, 255), metavar="GREY", help="The letterbox's grey, from 0 to 255."),
        option("--resize", type=click.Choice(list(RESIZES)), help="How an image is fitted to the input."),
        option("--bgr/--rgb", default=None, help="The order of the channels that the model takes."),
        option("--std", type=_numbers, metavar="S[,S,S]", help="What the pixels are then divided by."),
        option("--mean", type=_numbers, metavar="M[,M,M]", help="What is subtracted from pixels of 0 to 255."),
        option(
            "--family",
            type=click.Choice(FAMILIES),
            metavar="NAME",
            help=f"For an ONNX or a Caffe file that does not say: {', '.join(FAMILIES)}.",
        ),
    ):
        command = declare(command)
    return command


def model_and(rest: str = "", *, needs_weights: bool = True) -> Callable[[Any], Any]:
    """Declares `arguments`: a `GivenModel`, followed by the argument `rest`, if any. With "..." there may be several.

    One in brackets may be left out after an ONNX file.
    """
    usage = f"(NAME | CFG {'WEIGHTS' if needs_weights else '[WEIGHTS]'}) {rest}".rstrip()

    def split(context: click.Context, _argument: click.Parameter, given: Sequence[str]) -> tuple[Any, ...]:
        first, *others = given
        is_whole = holds_weights(first)
        if others and others[0].endswith(WEIGHTS_SUFFIXES) if is_whole else first.endswith(".caffemodel"):
            files_of(first, *others[:1])  # refuses them
        has_weights = not is_whole and (needs_weights or len(others) > bool(rest))
        weights = others.pop(0) if has_weights and others else None
        fits = len(others) == bool(rest) or (others and rest.endswith("..."))
        fits = fits or (not others and rest.startswith("[") and is_whole)
        if not fits or (others and not weights and others[0].endswith(WEIGHTS_SUFFIXES)):  # what follows was left out
            if not is_whole and not os.path.exists(first):  # noqa: PTH110, as pathlib raises for a long name
                raise JdlError(f"{first}: there is no such file, folder or model. {NAMES_HELP}")
            fault = f"{rest.removesuffix('...').strip('[]')} is missing"
            if not fits and others:
                fault = f"there is no place for {others[bool(rest)]}"
            model = f"{first} and {weights}" if weights else first
            raise JdlError(f"the arguments must be {usage}; with {model} as the model, {fault}")
        # Options come before arguments, so the command's own --size is known here, before the graph is traced.
        size = context.params.get("size") or context.params.get("input_size")
        said = {name: context.meta.get(f"jdl.{name}") for name in UserConvention._fields} | {"size": size}
        convention = UserConvention(**{name: value for name, value in said.items() if value is not None})
        return GivenModel(first, weights, convention), *others

    argument = click.argument("arguments", nargs=-1, required=True, metavar=usage, callback=split)
    return lambda command: argument(_convention_options(command))
