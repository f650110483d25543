from jdl._graph.fusion import fuse_arrays as fuse_softmax

__all__ = ["fuse_softmax"]
