"""For a file that does not say what it is, shows what each convention that it admits finds in the user's image."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from jdl._base.errors import JdlError, JdlWarning
from jdl._imported.convention import UnknownConventionError
from jdl._imported.options import UserConvention
from jdl.cli._images import InputFile
from jdl.cli._models import GivenModel
from jdl.cli._terminal import table, working

if TYPE_CHECKING:
    from jdl._imported.trials import Trial

_MAX_SHOWN = 6


@contextlib.contextmanager
def helping(model: GivenModel, inputs: Sequence[InputFile], names: str | None, dialect: str) -> Iterator[None]:
    """The command still fails, since one image proves nothing."""
    try:
        yield
    except UnknownConventionError as error:
        if image := next((each.path for each in inputs if not each.is_video), None):
            # Whatever stops the trials, the first error is the one to report.
            with contextlib.suppress(JdlError), warnings.catch_warnings(action="ignore", category=JdlWarning):
                for line in _lines(model, image, names, dialect):
                    error.add_note(line)
        raise


def _lines(model: GivenModel, image: str, names: str | None, dialect: str) -> list[str]:
    from jdl._images.reading import read_pixels
    from jdl._imported.model import ImportedModel
    from jdl._imported.trials import ranked_trials

    user = model.convention
    bare = model._replace(convention=UserConvention(anchors=user.anchors, size=user.size, is_bare=True))
    if not isinstance(network := bare.named(names, dialect), ImportedModel):
        return []
    with working("Trying each convention that the file admits..."):
        trials = ranked_trials(network, read_pixels(image), user)
    if not trials:
        return []
    if not trials[0].scores:
        return [f"None finds anything in {image}. Try an image that clearly shows the model's objects."]
    rows = [(_flags(each.options), len(each.scores), _objects(each)) for each in trials[:_MAX_SHOWN] if each.scores]
    heading = (
        f"This is what each finds in {image}, the likeliest first. Add one's flags, and check its boxes with --out:"
    )
    return [heading, *table(["flags", "objects", "the best"], rows, "lrl", "  ").splitlines()]


def _flags(options: UserConvention) -> str:
    numbers = {"anchors": options.anchors or None, "mean": options.mean, "std": options.std}
    words = [f"--family {options.family}"] if options.family else []
    words += [
        f"--{name} {','.join(f'{each:g}' for each in np.ravel(value))}"
        for name, value in numbers.items()
        if value is not None
    ]
    return " ".join(words + ([] if options.bgr is None else ["--bgr" if options.bgr else "--rgb"]))


def _objects(trial: "Trial") -> str:
    names = [each if isinstance(each, str) else f"class {each}" for each in trial.classes]
    return ", ".join(f"{name} {score:.2f}" for name, score in zip(names[:3], trial.scores, strict=False))
