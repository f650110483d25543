"""Detection layers for JAX: `jdl.ops` are functions, `jdl.nn` modules, and `jdl.load` opens a model's files."""

import lazy_loader

# __init__.pyi lists the names. They are imported on first use, so that `jdl.ops` needs no Flax and `jdl --help` no JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
