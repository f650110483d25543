"""Reads ONNX files. `jdl.load` is the way in, and `jdl.export_onnx` the way out."""
