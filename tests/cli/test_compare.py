import json

from tests.cli.running import run
from tests.support import DATA


def files(name):
    return [DATA / "layers" / name / file for file in ("net.cfg", "net.weights", "expected.npz")]


def test_the_wrong_reorg_is_named_with_the_layout_that_matches(tmp_path):
    cfg, *rest = files("reorg3d-two-heads")
    (tmp_path / "net.cfg").write_text(cfg.read_text().replace("[reorg3d]", "[reorg]"))
    result = run("compare", tmp_path / "net.cfg", *rest)
    lines = result.stdout.splitlines()
    assert result.exit_code == 1
    assert [line.split()[-1] for line in lines[1:47]] == ["ok"] * 28 + ["DIFFERS"] + ["ok"] * 17
    assert lines[-2:] == [
        "The first that differs is layer 28 [reorg].",
        "Layer 28: the other layout matches: the dump was made with [reorg3d], and the cfg has [reorg].",
    ]


def test_the_flag_that_a_diagnosis_names_cures_the_difference():
    result = run("compare", *files("conv-bn-pjreddie"), "--json")
    found = json.loads(result.stdout)
    assert (result.exit_code, found["first_difference"]) == (1, 0)
    assert "--dialect pjreddie" in found["layers"][0]["cause"]
    assert run("compare", *files("conv-bn-pjreddie"), "--dialect", "pjreddie").exit_code == 0


def test_a_missing_dump_is_bad_input():
    result = run("compare", *files("conv-bn")[:2], "nowhere.npz")
    assert (result.exit_code, result.stdout) == (2, "") and "nowhere.npz: cannot be read" in result.stderr
