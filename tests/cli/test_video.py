import json
import struct
import sys
import tracemalloc

import cv2
import numpy as np
import pytest
from PIL import Image

import jdl
from jdl._images.recording import recording
from jdl._images.video import Video, read_video
from tests.cli.running import run
from tests.support import FAULTS, assert_close


def write_video(path, seeds, codec="mp4v", rate=12):
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter_fourcc(*codec), rate, (512, 384))
    frames = {seed: jdl.demo.scene(seed).image[..., ::-1].copy() for seed in set(seeds)}
    for seed in seeds:
        writer.write(frames[seed])
    writer.release()
    return path


def test_each_frame_is_reported_and_drawn(tmp_path):
    result = run("detect", "demo", write_video(tmp_path / "é.avi", [0, 1, 2]), "--json", "--out", tmp_path / "out")
    lines = [json.loads(line) for line in result.stdout.splitlines()]
    assert (result.exit_code, [line["frame"] for line in lines]) == (0, [0, 1, 2])
    drawn = cv2.VideoCapture(str(tmp_path / "out" / "é.mp4"))
    assert drawn.get(cv2.CAP_PROP_FPS) == 12
    for line in lines:
        scene = jdl.demo.scene(line["frame"])
        assert sorted(row["class_id"] for row in line["detections"]) == sorted(scene.labels)
        change = abs(drawn.read()[1][..., ::-1] - scene.image.astype(int)).max(2)
        assert np.median(change) < 8 < 0.01 * (change > 60).sum()  # the same colours, and boxes on top


def test_memory_does_not_grow_with_the_length(tmp_path):
    video = write_video(tmp_path / "long.mp4", [0] * 100)
    run("detect", "demo", write_video(tmp_path / "short.mp4", [0]))  # imports everything
    tracemalloc.start()
    result = run("detect", "demo", video, "--out", tmp_path / "out")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.stdout.splitlines()[99] == f"{video}, frame 99: 2 circle, 2 square, 1 triangle"
    assert peak < 40 * 512 * 384 * 3


def test_damaged_videos_are_reported_and_leave_no_copy(tmp_path):
    whole = write_video(tmp_path / "whole.avi", [0, 1] * 10, "MJPG").read_bytes()
    (tmp_path / "cut.avi").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "text.mp4").write_text("no video")
    paths = [tmp_path / name for name in ("cut.avi", "text.mp4", "gone.mov", "whole.avi")]
    result = run("detect", "demo", *paths, "--out", tmp_path / "out")
    assert result.exit_code == 2
    for message in ("of its 20 frames could be read", "text.mp4: not a video", "gone.mov: cannot be read"):
        assert message in result.stderr
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["whole.mp4"]


@pytest.mark.parametrize(("name", "frames"), [("trimmed.mp4", 92), ("h264copy.avi", 62)])
def test_a_header_that_counts_too_many_frames_is_no_damage(name, frames, tmp_path):
    result = run("detect", "demo", FAULTS / "videos" / name, "--out", tmp_path)
    assert (result.exit_code, len(result.stdout.splitlines())) == (0, frames)
    [copy] = tmp_path.iterdir()
    assert cv2.VideoCapture(str(copy)).get(cv2.CAP_PROP_FRAME_COUNT) == frames


def test_frames_are_upright_also_where_opencv_does_not_turn_them_by_itself(monkeypatch):
    def as_in_4_11(*arguments, open_video=cv2.VideoCapture):
        capture = open_video(*arguments)
        capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 0)
        return capture

    monkeypatch.setattr(cv2, "VideoCapture", as_in_4_11)
    path = str(FAULTS / "videos/rotated.mp4")
    np.testing.assert_array_equal(next(iter(Video(path))).pixels, np.rot90(as_in_4_11(path).read()[1][..., ::-1]))


@pytest.mark.parametrize(("name", "codec"), [("a.mkv", "mp4v"), ("a.wmv", "WMV2")])
def test_a_container_that_counts_no_frames_is_still_known_to_be_cut(name, codec, tmp_path):
    path = write_video(tmp_path / name, [0, 1] * 5, codec)
    assert len(list(Video(str(path)))) == 10
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(jdl.DataError, match="is cut short: only"):
        list(Video(str(path)))


@pytest.mark.parametrize("matrix", [(-1, 0, 0, 1), (1, 0, 0, -1), (0, 1, 1, 0), (0, -1, -1, 0), (0, 1, -1, 0)])
def test_frames_are_shown_as_the_display_matrix_says(matrix, tmp_path):
    def packed(a, b, c, d):
        return struct.pack(">5i", *(each << 16 for each in (a, b, 0, c, d)))

    path = write_video(tmp_path / "a.mp4", [0])
    stored = cv2.VideoCapture(str(path)).read()[1][..., ::-1]
    before, _, after = path.read_bytes().rpartition(packed(1, 0, 0, 1))
    path.write_bytes(before + packed(*matrix) + after)
    places = np.stack(np.indices(stored.shape[:2])[::-1], -1) @ np.reshape(matrix, (2, 2))  # as ISO 14496-12 has it
    x, y = np.moveaxis(places - places.min((0, 1)), -1, 0)
    np.testing.assert_array_equal(next(iter(Video(str(path)))).pixels[y, x], stored)


def test_a_mirrored_matroska_file():
    path = str(FAULTS / "videos/mirrored.mkv")
    stored = cv2.VideoCapture(path)
    stored.set(cv2.CAP_PROP_ORIENTATION_AUTO, 0)
    np.testing.assert_array_equal(next(read_video(path)), stored.read()[1][:, ::-1, ::-1])


def test_a_copy_shows_each_frame_for_as_long_as_the_original_does(tmp_path):
    original = Video(str(FAULTS / "videos/variable-rate.mkv"))
    with recording(tmp_path / "a.mp4", original, b"") as save:
        for index, frame in enumerate(original):
            save(Image.new("RGB", (32, 16), (12 * index,) * 3), frame.seconds)
    copy = Video(str(tmp_path / "a.mp4"))
    shown = [round((frame.pixels.mean() + 2) / 12) for frame in copy]
    assert copy.rate == 10 and np.bincount(shown).tolist() == [1] * 9 + [31, 4, 3, 5, 3, 5, 4, 4, 4, 3, 1]


@pytest.mark.parametrize(("size", "rate"), [((65, 49), 12), ((64, 49), 12), ((64, 48), 211.222)])
def test_a_copy_has_any_size_and_rate(size, rate, tmp_path):
    original = Video(str(write_video(tmp_path / "a.avi", [0] * 3, "MJPG", rate)))
    with recording(tmp_path / "a.mp4", original, b"") as save:
        for frame in original:
            save(Image.new("RGB", size, (200, 100, 50)), frame.seconds)
    copy = Video(str(tmp_path / "a.mp4"))
    assert_close([frame.pixels for frame in copy], np.broadcast_to([200, 100, 50], (3, *size[::-1], 3)), 0.1)
    assert copy.rate == pytest.approx(rate, 1e-3)


def test_a_missing_extra_is_answered_with_its_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "cv2", None)
    result = run("detect", "demo", "film.mp4")
    assert result.exit_code == 2
    assert "pip install" in result.stderr
    assert "opencv-python-headless" in result.stderr
