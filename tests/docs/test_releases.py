"""What the last release made public keeps working. tests/data/releases holds its signatures, flags and examples."""

import ast
import re

import pytest

from jdl.cli import main
from tests.docs import reference
from tests.docs.test_examples import PAGES, commands, examples, run_commands, run_examples
from tests.formats.onnx_files import Builder
from tests.support import DATA, ROOT

RELEASE = DATA / "releases" / "ebd2823"
EXAMPLES = sorted(RELEASE.glob("examples/*.md"))
# The deliberate breaks, each with the names that one of the changelog's upgrade steps must have in backticks.
BREAKS = {
    "jdl.pretrained is gone": "pretrained load",
    "jdl.ssd.load_ssd300 is gone": "load_ssd300 load",
    "jdl.ssd.match_priors: padding_label has changed": "match_priors padding_label",
    "jdl.ssd.multibox_loss: padding_label has changed": "multibox_loss padding_label",
    "jdl.detect: score_threshold has changed": "detect score_threshold",
    "jdl.detect: iou_threshold has changed": "detect iou_threshold",
    "jdl.detect: class_agnostic has changed": "class_agnostic",
    "jdl.export_onnx: score_threshold has changed": "export_onnx score_threshold",
    "jdl.export_onnx: iou_threshold has changed": "export_onnx iou_threshold",
}


def signatures(page):
    """The arguments of each function, class and member on an API page. None where there are none to call it with."""
    found, owner = {}, ""
    code = "".join(re.findall(r"^```python\n(.*?)^```", page, re.M | re.S))
    for is_member, name, call in re.findall(r"^(  )?([\w.]+)(.*)", re.sub(r"\n {3,}", " ", code), re.M):
        owner = owner if is_member else name
        found[owner + name if is_member else name] = call or None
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


def test_a_released_call_is_still_valid_unless_it_is_a_listed_break():
    released = (RELEASE / "API.md").read_text("utf-8")
    released = released.replace("log=_to_stderr", "log=to_stderr")  # The same private function has a new name.
    assert len(signatures(released)) > 100
    assert set(breaks(released, reference.api())) == set(BREAKS)


def test_the_changelog_names_every_break():
    steps = re.search(r"^### Breaks.*?(?=^###? )", (ROOT / "CHANGELOG.md").read_text("utf-8"), re.M | re.S)[0]
    named = [set(re.findall(r"\w+", " ".join(re.findall(r"`(.*?)`", step)))) for step in steps.split("\n- ")]
    assert [each for each, words in BREAKS.items() if not any(set(words.split()) <= step for step in named)] == []


@pytest.mark.parametrize(
    ("call", "finding"),
    [("(b, a=1)", ["p.C.f: a has changed", "p.C.f: b has changed"]), ("(a,\n     b=2)", ["p.C.f: b has changed"]),
     ("(a, b=1, *, c)", ["p.C.f: c is required"]), ("(a=0, b=1, c=2)", []), ("g(a, b=1)", ["p.C.f is gone"]),
     ("(a, b)", ["p.C.f: b has changed"])],
)  # fmt: skip
def test_a_break_would_be_noticed(call, finding):
    page = "```python\np.C\n  .f{}\n```"
    assert list(breaks(page.format("(a, b=1)"), page.format(call))) == finding


def flags(page):
    """Each command and flag. A section's title names the commands that it is about."""
    found = set()
    for section in page.split("\n## ")[1:]:
        names = set(re.findall(r"\w+", section.partition("\n")[0])) - {"jdl", "Options", "of", "and"}
        listed = " ".join(re.findall(r"^  (?:-\w, )?(--[\w-]+(?: / --[\w-]+)?)", section, re.M))
        found |= {(name, flag) for name in names for flag in re.findall(r"--[\w-]+", listed) if flag != "--help"}
    return found


def test_the_commands_page_has_every_flag_and_no_released_one_is_gone():
    options = [(name, each) for name, command in main.commands.items() for each in command.params]
    now = {(name, flag) for name, each in options for flag in each.opts + each.secondary_opts if flag[:2] == "--"}
    released = flags((RELEASE / "commands.md").read_text("utf-8"))
    assert ("train", "--resume") in released
    assert released - now == set()
    assert flags(reference.commands()) == now


def changed(parts_of):
    """The released pages with an example that today's page of that name lacks. test_examples.py runs the others."""
    today = {page.name: parts_of(page) for page in PAGES}
    return [page for page in EXAMPLES if any(part not in today.get(page.name, ()) for part in parts_of(page))]


@pytest.mark.exhaustive
@pytest.mark.usefixtures("among_a_users_files")
@pytest.mark.parametrize("page", changed(lambda page: [each[1] for each in examples(page)]), ids=lambda page: page.stem)
def test_the_python_of_the_release_runs_unchanged(page):
    b = Builder()
    maps = b.pyramid(gain=1 / 255)
    heads = [b.rows(b.conv(x, 6, width), width) for width in (1, 1, 4, 10) for x in maps]
    b.save("yunet.onnx", *map(b.Sigmoid, heads[:6]), *heads[6:])
    run_examples(page)


@pytest.mark.exhaustive
@pytest.mark.usefixtures("among_a_users_files")
@pytest.mark.parametrize("page", changed(commands), ids=lambda page: page.stem)
def test_the_commands_of_the_release_run_unchanged(page):
    run_commands(page)
