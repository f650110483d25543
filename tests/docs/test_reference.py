"""The public surface changes only on purpose, and all of it is documented."""

import inspect
import re

import pytest
from flax import nnx

from tests.docs import reference


@pytest.mark.parametrize("page", reference.PAGES)
def test_the_public_signatures_and_flags_are_those_on_record(page):
    recorded, now = (reference.ROOT / page).read_text("utf-8"), reference.PAGES[page]()
    assert now.split() == recorded.split(), "if this breaks no caller, record it with `make reference`"


def test_every_public_function_and_class_has_an_example():
    things = [each for _, _, each in reference.public() if not issubclass_of(each, Exception)]
    assert [each.__name__ for each in things if ">>>" not in (each.__doc__ or "")] == []


def undocumented_arguments(thing):
    def described(heading):
        blocks = "".join(re.findall(rf"^{heading}:\n((?: .*\n)+)", inspect.getdoc(thing) + "\n", re.M))
        return re.findall(r"\w+", " ".join(re.findall(r"^    ([\w*][\w, *]*):", blocks, re.M)))

    documented = described("Args") + described("Attributes")
    signature = inspect.signature(thing.__init__ if issubclass_of(thing, nnx.Module) else thing)
    missing = [name for name in signature.parameters if name not in (*documented, "self") and name[0] != "_"]
    if any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values()):
        return missing
    return missing + [f"{name} is no argument" for name in described("Args") if name not in signature.parameters]


def issubclass_of(thing, base):
    return inspect.isclass(thing) and issubclass(thing, base)


def test_every_public_argument_is_documented():
    things = [each for _, name, each in reference.public() if name not in reference.RESULTS]
    missing = {each.__name__: undocumented_arguments(each) for each in things if not issubclass_of(each, Exception)}
    assert {name: arguments for name, arguments in missing.items() if arguments} == {}
