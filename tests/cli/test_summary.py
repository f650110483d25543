import json

from tests.cli.running import run
from tests.support import write_cfg, write_weights

LAYERS = "[conv]\nfilters=6\nsize=3\npad=1\ngroups=3\nbatch_normalize=1\n[conv]\nxnor=1\n[route]\nlayers=0,1\n[conn]"
FLOATS = [6 * 9 + 4 * 6, 6 + 1, 0, 420 + 1]


def test_the_table_and_the_totals_also_of_a_layer_that_cannot_run(tmp_path):
    result = run("summary", write_cfg(tmp_path, LAYERS), write_weights(tmp_path, [1] * sum(FLOATS)))
    lines = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert lines[:5] == [
        "layer type from input output parameters FLOPs",
        "0 convolutional 6x10x3 6x10x6 78 6,480",
        "1 convolutional 6x10x6 6x10x1 7 720",
        "2 route 0,1 6x10x(6,1) 6x10x7",
        "3 connected 6x10x7 1x1x1 421 840",
    ]
    assert lines[6].startswith("4 layers, 506 parameters") and lines[7].endswith("net.weights fits.")
    assert result.exit_code == 0 and "line 11: layer 1 [convolutional]: jdl does not run xnor" in result.stderr


def test_json_is_printed_even_if_the_weights_do_not_fit(tmp_path):
    result = run("summary", write_cfg(tmp_path, LAYERS), write_weights(tmp_path, [1] * 80), "--json")
    found = json.loads(result.stdout)
    assert [layer["weights_floats"] for layer in found["layers"]] == FLOATS
    assert (found["layers"][2]["type"], found["layers"][2]["shape"]) == ("route", [6, 10, 7])
    assert (found["weights_floats"], found["weights_fit"], result.exit_code) == (506, False, 2)
    assert "needs 2,044 bytes, and the file has 340; it ends in the kernel of layer 1" in result.stderr


def test_swapped_files(tmp_path):
    result = run("summary", write_weights(tmp_path, [1]), write_cfg(tmp_path, LAYERS))
    assert (result.exit_code, result.stdout) == (2, "") and "are the files in the right order?" in result.stderr
