"""Input past a limit is refused before it costs much, and input within one is read in bounded memory."""

import json
import subprocess
import sys
import tracemalloc

import pytest
import simplejpeg
from PIL import Image

import jdl
from tests.data_sets.test_formats import coco_content, image, write


@pytest.fixture
def folder(tmp_path):
    image(tmp_path / "images/d.jpg")
    write(tmp_path / "labels/d.txt", "0 .5 .5 .5 .5")
    return tmp_path


def peak_of(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def refused(path, message):
    with pytest.raises(jdl.DataError, match=message):
        jdl.data.load(path, "train")


def test_yaml_aliases_are_not_expanded(folder):
    start = f"long: &long {'x' * 20_000}\nmany: &many [{'a,' * 1500}]\n"
    write(folder / "data.yaml", start + "".join(f"k{i}: *many\n" for i in range(1500)) + "train: images\nnames: [a]")
    assert peak_of(lambda: jdl.data.load(folder)) < 30 << 20
    for rest, message in [
        (f"train: images\nnames: [{'*long,' * 1000}]", "line 4: its aliases stand for over 4 MiB"),
        (f"train: [{'*many,' * 1000}]\nnames: [a]", "line 3: must be one piece of text, or a list of them"),
    ]:
        write(folder / "data.yaml", start + rest)
        refused(folder, message)


def test_a_folders_yaml_is_measured_before_it_is_read(folder):
    with (folder / "data.yaml").open("wb") as file:
        file.truncate(1 << 30)
    assert peak_of(lambda: refused(folder, "over 4 MiB, which is too large for a data.yaml")) < 30 << 20


@pytest.mark.parametrize("name", ["classes.txt", "data.yaml", "coco.json", None])
@pytest.mark.exhaustive
def test_the_limit_of_classes_holds_wherever_they_are_declared(name, folder):
    names = [f"c{index}" for index in range(50_001)]
    categories = [{"id": index, "name": each} for index, each in enumerate(names)]
    texts = {
        "classes.txt": "\n".join(names),
        "data.yaml": f"train: images\nnames: [{', '.join(names)}]",
        "coco.json": json.dumps(coco_content("val") | {"categories": categories}),
    }
    if name:
        write(folder / name, texts[name])
    with pytest.raises(jdl.DataError, match="has 50,001 classes, over the limit of 50,000"):
        jdl.data.load(folder, names=None if name else names)


def test_a_number_with_thousands_of_digits(folder):
    write(folder / "coco.json", json.dumps(coco_content("val")).replace('"id": 0', f'"id": {"7" * 5000}'))
    with pytest.raises(jdl.DataError, match=r"coco\.json: holds a number with thousands of digits"):
        jdl.data.load(folder)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak of memory from /proc")
@pytest.mark.exhaustive
def test_large_photos_are_checked_in_less_memory_than_one_of_them_takes(tmp_path):
    Image.new("RGB", (8000, 6000)).save(tmp_path / "0.jpg")
    for index in range(16):
        write(tmp_path / f"{index}.jpg", (tmp_path / "0.jpg").read_bytes())
        write(tmp_path / f"{index}.txt", "0 .5 .5 .5 .5")
    code = """
import re, sys, jdl.data
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
before = peak()
print(len(jdl.data.load(sys.argv[1])), peak() - before)
"""
    count, growth = map(int, subprocess.check_output([sys.executable, "-c", code, tmp_path]).split())
    assert count == 16 and growth < 8000 * 6000 * 3


def test_a_lack_of_memory_is_not_blamed_on_the_image(folder, monkeypatch):
    def load(*_, **__):
        raise MemoryError

    monkeypatch.setattr(simplejpeg, "decode_jpeg", load)
    with pytest.raises(MemoryError, match=r"d\.jpg: there is not enough memory"):
        jdl.data.load(folder, skip_bad=True)


def test_an_image_over_the_limit_is_refused(tmp_path):
    Image.new("1", (14_000, 13_000)).save(tmp_path / "b.png")
    write(tmp_path / "b.txt", "0 .5 .5 .5 .5")
    with pytest.raises(jdl.DataError, match=r"b\.png: over the limit of 175"):
        jdl.data.load(tmp_path)
