"""Every example in the manual and every notebook runs."""

import os
import re
import shlex
import shutil
import subprocess
import sys

import nbformat
import numpy as np
import pytest

import jdl
from jdl.models.catalogue import NAMES
from tests.cli.running import run
from tests.cli.test_video import write_video
from tests.docs.run_notebooks import NOTEBOOKS, executed, outputs_of
from tests.support import ROOT, needs_kernels

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TRAINS = ROOT / "docs" / "networks.md"
DEPLOYS = ROOT / "docs" / "deploying.md"  # test_deploying.py runs its script


def examples(page, language="python"):
    return list(re.finditer(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S))


def commands(page):
    """With the demo for any model's name, and one step for any minutes. test_processes.py has several hosts."""
    text = "".join(example[1] for example in examples(page, "sh")).replace("--minutes 10", "--steps 1 --devices 1")
    lines = [shlex.split(line, comments=True) for line in re.findall(r"^jdl (.*)", text, re.M)]
    return [["demo" if word in NAMES else word for word in line] for line in lines if "--coordinator" not in line]


@pytest.mark.exhaustive
@pytest.mark.usefixtures("among_a_users_files")
@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda page: page.name)
def test_the_commands_of_a_page_run_in_order(page):
    run_commands(page)


def run_commands(page):
    jdl.demo.write_scenes("data", 10)
    for kind in ("images", "labels"):
        shutil.copytree(f"data/{kind}/val", f"data/{kind}/test")
    shutil.copytree("data/images/val", "photos")
    write_video("film.mp4", [0, 1])
    jdl.save_dump(jdl.load("demo"), np.ones((1, 16, 32, 3)), "dump.npz")
    for command in commands(page):
        result = run(*command)
        assert result.exit_code == 0 and result.stdout, (command, result.stderr)


@pytest.mark.exhaustive
@pytest.mark.usefixtures("among_a_users_files")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if examples(page) and page not in (TRAINS, DEPLOYS)], ids=lambda page: page.name
)
def test_the_python_of_a_page_runs_in_order(page):
    run_examples(page)


@pytest.mark.exhaustive
def test_the_detector_of_your_own_learns(tmp_path):
    """It has a process of its own, since the tests' four devices would keep it off the CPU kernels."""
    program = "".join(example[1] for example in examples(TRAINS))
    environment = os.environ | {"PYTHONPATH": str(ROOT), "XLA_FLAGS": ""}
    output = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, env=environment)
    assert float(output) >= 0.9


def run_examples(page):
    names = {"__name__": "__main__"}
    for example in examples(page):
        lines_before = "\n" * example.string.count("\n", 0, example.start(1))
        exec(compile(lines_before + example[1], page, "exec"), names)
    return names


@pytest.mark.parametrize("page", sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]), ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(
        r"\]\((?!http)([^)#]*)#?([^)]*)\)", re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.S)
    ):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*?)(?:\]\(.*)?$", path.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_is_stored_small_and_with_its_images(path):
    assert any("image/png" in output.get("data", {}) for output in outputs_of(nbformat.read(path, 4)))
    assert path.stat().st_size < 400_000


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_stores_no_path_of_the_machine_that_ran_it(path):
    outputs = outputs_of(nbformat.read(path, 4))
    text = "\n".join(output.get("text") or output.data.get("text/plain", "") for output in outputs)
    assert re.findall(r"(?<![\w/])/\w+/\S*", text) == []


@needs_kernels
@pytest.mark.exhaustive
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_with_no_warning(path):
    assert [output.text for output in outputs_of(executed(path)) if output.get("name") == "stderr"] == []
