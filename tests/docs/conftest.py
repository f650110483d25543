import shutil

import pytest
from PIL import Image

import jdl
from tests.formats import caffe_files, onnx_files


@pytest.fixture
def among_a_users_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for path in jdl.fetch("demo"):
        shutil.copy(path, f"model{path.suffix}")
    Image.fromarray(jdl.demo.scene(0).image).save("photo.jpg")
    onnx_files.write_stand_ins(tmp_path)
    caffe_files.write(tmp_path)
    shutil.copy("yolo11n.onnx", "best.onnx")
