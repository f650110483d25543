"""What ONNX and Caffe files share: a graph of ONNX's operators, and the NNX module that runs it."""
