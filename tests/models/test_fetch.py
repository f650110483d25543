"""Models by name, from a server on loopback."""

import hashlib
import http.server
import json
import threading

import pytest
from PIL import Image

import jdl
from jdl.models.catalogue import FAMILY_OF, PUBLISHED, Remote
from tests.cli.running import run
from tests.support import REFERENCE, needs_reference

FILES = {path.name: path.read_bytes() for path in jdl.fetch("demo")}


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        _, manner, name = self.path.split("/")
        body = FILES[name]
        if manner == "refusing":
            return self.send_error(403)
        body = {"page": b"<!DOCTYPE html>Sign in", "changed": body[::-1], "endless": body * 2}.get(manner, body)
        self.send_response(200)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        return self.wfile.write(body[:1000] if manner == "cut" else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Publishes the demo's files as yolov4-tiny, with its weights at places that behave in these manners."""
    server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
    server.asked = []
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setenv("JDL_CACHE", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def remote(name, manners):
        urls = tuple(f"http://127.0.0.1:{server.server_port}/{manner}/{name}" for manner in manners)
        return Remote(urls, ("0" * 64, hashlib.sha256(FILES[name]).hexdigest()), len(FILES[name]))

    def publish(*manners):
        remotes = tuple(remote(name, manners if "weights" in name else ["good"]) for name in FILES)
        monkeypatch.setitem(PUBLISHED, "yolov4-tiny", remotes)
        return server

    yield publish
    server.shutdown()
    server.server_close()


def test_a_model_is_fetched_once_and_detects_by_name(serve, tmp_path):
    server, scene = serve("refusing", "good"), jdl.demo.scene(5)
    Image.fromarray(scene.image).save(tmp_path / "photo.png")
    result = run("detect", "yolov4-tiny", tmp_path / "photo.png", "--json")
    names = [row["name"] for row in json.loads(result.stdout)["detections"]]
    assert sorted(names) == sorted(jdl.demo.NAMES[label] for label in scene.labels)
    assert jdl.load("yolov4-tiny").class_names == jdl.demo.NAMES
    assert run("fetch", "yolov4-tiny").stdout.split() == [str(tmp_path / "models" / name) for name in list(FILES)[:2]]
    assert len(server.asked) == 4


@pytest.mark.parametrize(
    ("manner", "cause"),
    [("refusing", "403"), ("page", "web page"), ("changed", "checksum"), ("cut", "broke off"), ("endless", "larger")],
)
def test_a_bad_download_leaves_nothing_and_says_what_to_do(serve, tmp_path, manner, cause):
    serve(manner)
    with pytest.raises(jdl.JdlError, match=f"demo.weights: .*{cause}.* save it as .*demo.weights"):
        jdl.fetch("yolov4-tiny")
    assert [path.name for path in (tmp_path / "models").iterdir()] == ["demo.cfg"]


def test_offline_it_takes_files_fetched_by_hand_but_not_damaged_ones(serve, tmp_path):
    server = serve("good")
    server.shutdown()
    server.server_close()
    result = run("fetch", "yolov4-tiny")
    assert (result.exit_code, result.stderr.count("\n")) == (2, 1)
    assert "offline" in result.stderr
    for name, content in FILES.items():
        (tmp_path / "models" / name).write_bytes(content)
    weights = jdl.fetch("yolov4-tiny")[1]
    weights.write_bytes(FILES["demo.weights"][:-4] + bytes(4))
    with pytest.raises(jdl.JdlError, match="checksum"):
        jdl.fetch("yolov4-tiny")


def test_a_misspelt_name_gets_a_suggestion():
    assert "did you mean 'yolov4-tiny'" in run("detect", "yolov4tiny", "photo.jpg").stderr
    assert "give the path of its cfg" in run("detect", "yolov4", "mine.weights", "photo.jpg").stderr


@needs_reference
def test_the_checksums_and_sizes_are_those_of_the_published_files():
    fastest = REFERENCE / "trained" / "yolo-fastest-1.1"
    for name in PUBLISHED.keys() - FAMILY_OF.keys():
        cfg, weights, _ = PUBLISHED[name]
        path = fastest / "net.cfg" if "fastest" in name else REFERENCE / "cfg" / "alexeyab" / cfg.name
        assert hashlib.sha256(path.read_bytes()).hexdigest() in cfg.sha256
        key = f"alexeyab/{cfg.name}"
        if entry := json.loads((REFERENCE / "cfg" / "index.json").read_text())["cfgs"].get(key):
            assert weights.max_bytes - 4 * entry["weights_floats"] in (16, 20)
    assert hashlib.sha256((fastest / "net.weights").read_bytes()).hexdigest() in PUBLISHED[fastest.name][1].sha256
