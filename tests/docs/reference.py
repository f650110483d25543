"""Writes the record of what is public, API.md and docs/commands.md, from the code: `make reference`."""

import collections
import dataclasses
import importlib
import inspect
import itertools
import re
import textwrap
from pathlib import Path

import click

from jdl.cli import main
from jdl.cli._models import MODEL_HELP

ROOT = Path(__file__).parents[2]
PACKAGES = "jdl jdl.ops jdl.nn jdl.yolo jdl.ssd jdl.darknet jdl.data jdl.training jdl.demo".split()
# jdl makes these, so their constructors are free to change.
RESULTS = "Comparison Evaluation Model Network Predictor Result Site".split()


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


def signature(name, function):
    """Lines of up to 100 columns, which break only between arguments."""

    def shown(default):
        if callable(default) and default is not inspect.Parameter.empty:
            return Shown(getattr(default, "__name__", "..."))
        return Shown(f"{type(default).__name__}()") if dataclasses.is_dataclass(default) else default

    parameters = [
        each.replace(annotation=each.empty, default=shown(each.default))
        for each in inspect.signature(function).parameters.values()
        if each.name != "self" and not each.name.startswith("_")
    ]
    lines = [name]
    for part in re.split(r"(?<=,) (?=[*/]|[a-z_]\w*[=,)])", str(inspect.Signature(parameters))):
        if len(lines[-1]) + len(part) > 99:
            lines.append(" " * len(name))
        lines[-1] += part if part[0] == "(" else f" {part}"
    return "\n".join(lines)


def attributes(kind):
    """Those that its docstring describes, and its constructor does not show."""
    block = re.search(r"^Attributes:\n((?: .*\n)+)", inspect.getdoc(kind) + "\n", re.M)
    names = re.findall(r"\w+", " ".join(re.findall(r"^    (\w[\w, ]*):", block[1], re.M))) if block else []
    shown = (
        inspect.signature(kind).parameters if dataclasses.is_dataclass(kind) and kind.__name__ not in RESULTS else ()
    )
    return [f"  .{name}" for name in names if name not in shown]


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
                yield signature(f"  .{name}", member)
            elif isinstance(member, property):
                yield f"  .{name}"


def entry(package, name, each):
    path, is_class = f"{package.__name__}.{name}", inspect.isclass(each)
    if is_class and (issubclass(each, Exception) or name in RESULTS):
        call = path
    else:
        call = signature(path, each.__init__ if is_class and not issubclass(each, tuple) else each)
    code = "\n".join([call, *(members(each) if is_class else ())])
    summary = " ".join(inspect.getdoc(each).partition("\n\n")[0].split())
    summary = re.sub(r"`[^`]*`|(\*)", lambda found: r"\*" if found[1] else found[0], summary)
    source = Path(inspect.getmodule(each).__file__).relative_to(ROOT).as_posix()
    return f"\n### [{name}]({source})\n\n{summary}\n\n```python\n{code}\n```\n"


def api():
    packages = ", ".join(f"[{name}](#{name.replace('.', '')})" for name in PACKAGES)
    text = f"""# Every public name

{packages}

Each name links to its source, whose docstring describes the arguments and has an example. A class that is shown with no
arguments is made by jdl, and not by you. `make reference` writes this page from the code.
"""
    for package, names in itertools.groupby(public(), lambda each: each[0]):
        text += f"\n## {package.__name__}\n\n{package.__doc__}\n"
        if constants := [
            f"{package.__name__}.{name}\n"
            for name in package.__all__
            if name.isupper() and not callable(getattr(package, name))
        ]:
            text += f"\n```python\n{''.join(constants)}```\n"
        text += "".join(entry(*each) for each in names)
    return text


def shared_options():
    """The options that four or more commands have alike, by the names of those commands."""
    owners = collections.defaultdict(list)
    for name in main.commands:
        for record in options_of(name):
            owners[record].append(name)
    groups = collections.defaultdict(list)
    for record, names in owners.items():
        if len(names) >= 4:
            groups[*names].append(record)
    return groups


def context_of(name):
    root = click.Context(main, info_name="jdl", terminal_width=110, max_content_width=110, **main.context_settings)
    return click.Context(main.commands[name], root, name)


def options_of(name):
    options = [each for each in main.commands[name].params if isinstance(each, click.Option)]
    return [each.get_help_record(context_of(name)) for each in options]


def help_without(name, shared):
    command, context = main.commands[name], context_of(name)
    page = context.make_formatter()
    command.format_usage(context, page)
    command.format_help_text(context, page)
    if own := [record for record in options_of(name) if record not in shared]:
        with page.section("Options"):
            page.write_dl(own)
    return page.getvalue()


def commands():
    text = f"""# Commands

Results go to stdout; progress, warnings and errors go to stderr. The options that most commands share are at the end.

{textwrap.fill(MODEL_HELP, 120, break_on_hyphens=False)}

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
| `JDL_THREADS` | The number of [threads](deploying.md#threads-and-processes) of the kernels. |
| `JAX_ENABLE_COMPILATION_CACHE=0` | The commands keep no compiled programs. |
"""
    groups = shared_options()
    shared = [record for records in groups.values() for record in records]
    for name in main.commands:
        text += f"\n## jdl {name}\n\n```text\n{help_without(name, shared)}```\n"
    for (*names, last), records in groups.items():
        page = context_of(last).make_formatter()
        with page.indentation():
            page.write_dl(records)
        text += f"\n## Options of {', '.join(names)} and {last}\n\n```text\n{page.getvalue()}```\n"
    return text


PAGES = {"API.md": api, "docs/commands.md": commands}

if __name__ == "__main__":
    for page, make in PAGES.items():
        (ROOT / page).write_text(make(), "utf-8")
