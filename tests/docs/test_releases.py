"""What a release made public keeps working. tests/data/releases holds each one's reference pages and examples."""

import ast
import re

import pytest

from tests.docs import reference
from tests.docs.test_examples import run_examples
from tests.support import DATA

RELEASES = sorted((DATA / "releases").iterdir())
EXAMPLES = sorted(DATA.glob("releases/*/examples/*.md"))
# Deliberate breaks. Each has its upgrade step in CHANGELOG.md.
BREAKS = {f"jdl.ssd.{name}: padding_label is required" for name in ("match_priors", "multibox_loss")}
BREAKS |= {"jdl.detect: iou_threshold has changed"}


def signatures(page):
    """The arguments of each function, class and member on an API page. None where there are none to call it with."""
    found = {}
    for section in page.split("\n## ")[1:]:
        package = section.split()[0]
        for name, call, rest in re.findall(r"^- \*\*(\w+)\*\*(?:`(.*?)`)?<br>(.*)", section, re.M):
            found[f"{package}.{name}"] = call or None
            for member, arguments in re.findall(r"`\.?(\w+)(\(.*?\))?`", rest.partition(" Has ")[2]):
                found[f"{package}.{name}.{member}"] = arguments or None
    return found


def parameters(call):
    """Each one's position, if it can be passed by one, and its default."""
    arguments = ast.parse(f"def f{call or '()'}: pass").body[0].args
    defaults = [None] * (len(arguments.args) - len(arguments.defaults)) + arguments.defaults
    found = {each.arg: (index, defaults[index]) for index, each in enumerate(arguments.args)}
    found |= {each.arg: (None, value) for each, value in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)}
    found |= {
        star: (None, ast.Constant(())) for star, each in (("*", arguments.vararg), ("**", arguments.kwarg)) if each
    }
    return {name: (place, default and ast.unparse(default)) for name, (place, default) in found.items()}


def breaks(old_page, new_page):
    now = signatures(new_page)
    for name, call in signatures(old_page).items():
        if name not in now:
            yield f"{name} is gone"
        elif call:
            old, new = parameters(call), parameters(now[name])
            for key, (place, default) in old.items():
                if key not in new or place not in (None, new[key][0]) or default not in (None, new[key][1]):
                    yield f"{name}: {key} has changed"
            yield from (f"{name}: {key} is required" for key in new if key not in old and new[key][1] is None)


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_every_released_call_is_still_valid(release):
    released = (release / "api.md").read_text("utf-8")
    assert len(signatures(released)) > 100
    assert set(breaks(released, reference.api())) <= BREAKS


@pytest.mark.parametrize(
    ("call", "finding"),
    [("(b, a=1)", ["p.f: a has changed", "p.f: b has changed"]), ("(a, b=2)", ["p.f: b has changed"]),
     ("(a, b=1, *, c)", ["p.f: c is required"]), ("(a=0, b=1, c=2)", [])],
)  # fmt: skip
def test_a_break_would_be_noticed(call, finding):
    assert list(breaks("\n## p\n- **f**`(a, b=1)`<br>", f"\n## p\n- **f**`{call}`<br>")) == finding


def flags(page):
    sections = page.split("\n## ")[1:]
    return {(each.split()[1], flag) for each in sections for flag in re.findall(r"^  (?:-\w, )?(--[\w-]+)", each, re.M)}


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_every_released_flag_is_still_there(release):
    released = flags((release / "commands.md").read_text("utf-8"))
    assert ("train", "--resume") in released
    assert released - flags(reference.commands()) == set()


@pytest.mark.exhaustive
@pytest.mark.usefixtures("among_a_users_files")
@pytest.mark.parametrize("page", EXAMPLES, ids=lambda page: f"{page.parts[-3]}-{page.stem}")
def test_the_examples_of_a_release_run_unchanged(page):
    run_examples(page)
