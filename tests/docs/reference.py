"""Writes the record of what is public, tests/docs/api.md and docs/commands.md, from the code: `make reference`."""

import dataclasses
import importlib
import inspect
import re
from pathlib import Path

import click

from jdl.cli import main

ROOT = Path(__file__).parents[2]
PACKAGES = "jdl jdl.ops jdl.nn jdl.darknet jdl.ssd jdl.yolo jdl.data jdl.training jdl.demo".split()
# jdl makes these, so their constructors are free to change.
RESULTS = "Comparison Evaluation Network Predictor Result Site".split()


def public():
    """Yields the package, name and object of each public function and class, once."""
    seen = []
    for package in map(importlib.import_module, PACKAGES):
        for name in sorted(package.__all__, key=str.lower):
            if callable(each := getattr(package, name)) and each not in seen:
                seen.append(each)
                yield package, name, each


class Shown(str):
    def __repr__(self):
        return self


def arguments(function):
    def shown(default):
        if callable(default) and default is not inspect.Parameter.empty:
            return Shown(getattr(default, "__name__", "..."))
        return Shown(f"{type(default).__name__}()") if dataclasses.is_dataclass(default) else default

    parameters = [
        each.replace(annotation=each.empty, default=shown(each.default))
        for each in inspect.signature(function).parameters.values()
        if each.name != "self" and not each.name.startswith("_")
    ]
    return str(inspect.Signature(parameters))


def attributes(kind):
    """Those that its docstring describes, and its constructor does not show."""
    block = re.search(r"^Attributes:\n((?: .*\n)+)", inspect.getdoc(kind) + "\n", re.M)
    names = re.findall(r"\w+", " ".join(re.findall(r"^    (\w[\w, ]*):", block[1], re.M))) if block else []
    shown = () if kind.__name__ in RESULTS or not names else inspect.signature(kind.__init__).parameters
    return [f"`.{name}`" for name in names if name not in shown]


def members(kind):
    yield from attributes(kind)
    own = {
        name: member
        for base in kind.__mro__[::-1]
        if base.__module__.startswith("jdl")
        for name, member in vars(base).items()
    }
    for name, member in own.items():
        if name == "__call__" or name[0] != "_":
            if inspect.isfunction(member):
                yield f"`{'' if name == '__call__' else '.' + name}{arguments(member)}`".replace("`(", "`instance(")
            elif isinstance(member, property):
                yield f"`.{name}`"


def api():
    lines = [
        "# API\n",
        "The record of the public signatures, to which the tests compare the code. `make reference` writes it.",
        "A class that is shown with no arguments is made by jdl, and not by you.",
    ]
    current = None
    for package, name, each in public():
        if package is not current:
            current = package
            lines.append(f"\n## {package.__name__}\n\n{package.__doc__}\n")
        is_class = inspect.isclass(each)
        if is_class and (issubclass(each, Exception) or name in RESULTS):
            call = ""
        else:
            call = arguments(each.__init__ if is_class and not issubclass(each, tuple) else each)
        summary = inspect.getdoc(each).partition("\n")[0]
        listed = ", ".join(members(each)) if is_class else ""
        lines.append(
            f"- **{name}**" + (f"`{call}`" if call else "") + f"<br>{summary}" + (f" Has {listed}." if listed else "")
        )
    return "\n".join(lines) + "\n"


def commands():
    text = """# Commands

Results go to stdout; progress, warnings and errors go to stderr.

| Exit status | Meaning |
|---|---|
| 0 | Success |
| 1 | A comparison differs |
| 2 | Bad input, an output that cannot be written, or too little memory |
| 70 | A fault in jdl, with its traceback |
| 130, 141 | Ctrl-C; a closed pipe |

| Variable | Effect |
|---|---|
| `JDL_CACHE` | Where downloads and compiled programs are kept, in place of `~/.cache/jdl`. It is safe to delete. |
| `JDL_CPU_KERNELS` | `off` runs everything on XLA. `avx512`, `avx2` or `baseline` picks a build of the kernels. |
| `JAX_ENABLE_COMPILATION_CACHE=0` | The commands keep no compiled programs. |
"""
    root = click.Context(main, info_name="jdl", terminal_width=110, max_content_width=110, **main.context_settings)
    for name, command in main.commands.items():
        text += f"\n## jdl {name}\n\n```text\n{command.get_help(click.Context(command, root, name))}\n```\n"
    return text


PAGES = {"tests/docs/api.md": api, "docs/commands.md": commands}

if __name__ == "__main__":
    for page, make in PAGES.items():
        (ROOT / page).write_text(make(), "utf-8")
