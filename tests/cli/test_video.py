import json
import sys
import tracemalloc

import cv2
import numpy as np
import pytest

import jdl
from jdl._images.video import Video
from tests.cli.running import run
from tests.support import FAULTS


def write_video(path, seeds, codec="mp4v"):
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter_fourcc(*codec), 12, (512, 384))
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
    np.testing.assert_array_equal(next(iter(Video(path))), np.rot90(as_in_4_11(path).read()[1][..., ::-1]))


def test_a_missing_extra_is_answered_with_its_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "cv2", None)
    result = run("detect", "demo", "film.mp4")
    assert result.exit_code == 2
    assert "pip install" in result.stderr
    assert "opencv-python-headless" in result.stderr
