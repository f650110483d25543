"""Compiles a trained model into a `Predictor`, and detects objects with it."""

from jdl._images.drawing import draw
from jdl._images.resizing import preprocess
from jdl.inference._baseline import plain_jax
from jdl.inference._detect import Candidates, Detections, NotFiniteError, candidates, detect, network_input, spec_of
from jdl.inference._predictor import Predictor, for_inference

__all__ = [
    "Candidates",
    "Detections",
    "NotFiniteError",
    "Predictor",
    "candidates",
    "detect",
    "draw",
    "for_inference",
    "network_input",
    "plain_jax",
    "preprocess",
    "spec_of",
]
