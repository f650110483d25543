"""Rounds a trained model's convolutions to 8-bit integers, as far as its results allow."""

from jdl.quantization import _compact, _interfaces  # noqa: F401
from jdl.quantization._model import Quantized
from jdl.quantization._quantizing import quantize

__all__ = ["Quantized", "quantize"]
