"""The names of the conventions that a user can give an ONNX file. The command line lists them without JAX."""

FAMILIES = ("ultralytics", "yolov5", "yolox", "nanodet", "picodet", "ultraface")
