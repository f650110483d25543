"""Compiles a trained model into a `Predictor`, and detects objects with it."""

import lazy_loader

# __init__.pyi lists the names. They are imported on first use, so that a stored detector runs without Flax.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
