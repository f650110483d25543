"""What jdl raises and warns about, and the wording that its messages share."""

import difflib
import sys
import warnings
from collections.abc import Callable, Iterable, Sequence


class JdlError(ValueError):
    """Bad input to jdl. The message names the cause."""


class ShapeError(JdlError):
    """An array whose shape or dtype does not suit the op it was given to."""


class CfgError(JdlError):
    """A Darknet cfg that jdl cannot read or run."""


class WeightsError(JdlError):
    """A weights file that is damaged or does not fit the model."""


class DataError(JdlError):
    """An image, a list of names or another data file that cannot be used."""


class JdlWarning(UserWarning):
    """Something that jdl went on with, but that you should know."""


# Takes a place, and what was found there. A reader of many files passes one that gathers them.
Remark = Callable[[object, str], None]


def warn(where: object, what: str) -> None:
    warnings.warn(f"{where}: {what}", JdlWarning, stacklevel=2)


def to_stderr(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def closest(word: str, choices: Iterable[str], cutoff: float = 0.7) -> str | None:
    return next(iter(difflib.get_close_matches(word, list(choices), 1, cutoff)), None)


def suggestion(word: str, choices: Iterable[str]) -> str:
    """Ends a message about an unknown word with the nearest choice, or else with all of them."""
    choices = sorted(choices)
    nearest = closest(word, choices)
    return f"did you mean {nearest!r}?" if nearest else f"the choices are {', '.join(choices)}"


def counted(number: int, noun: str, ending: str = "s") -> str:
    return f"{number:,} {noun}{'' if number == 1 else ending}"


def some(items: Sequence[object], limit: int = 3) -> str:
    """Lists the first few items, and says how many more there are."""
    return ", ".join(map(str, items[:limit])) + (f" and {len(items) - limit:,} more" if len(items) > limit else "")


def quoted(text: str) -> str:
    return repr(text if len(text) <= 60 else text[:60] + "...")


class NotFiniteError(JdlError):
    def __str__(self) -> str:
        return "detect: the network gave NaN or infinity; its weights are damaged or its training diverged"
