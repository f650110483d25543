"""Reads Caffe's prototxt and caffemodel files, with the layers of its SSD fork. `jdl.load` is the way in."""
