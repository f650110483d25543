"""Vectorised, threaded float32 kernels in C++, called through XLA's FFI."""

from jdl_kernels.cpu.algorithms import convolution_layer, price_of_memory
from jdl_kernels.cpu.forward import conv2d, max_pool, why_unsupported
from jdl_kernels.cpu.gradients import input_gradient, kernel_gradient, max_pool_gradient
from jdl_kernels.cpu.host import resizer, suppress
from jdl_kernels.cpu.library import build_name, release_scratch, thread_count, unavailable
from jdl_kernels.cpu.loops import MAX_AXES, OPERATIONS
from jdl_kernels.cpu.normalization import batch_norm, frozen_norm
from jdl_kernels.cpu.program import Program
from jdl_kernels.cpu.steps import ACTIVATIONS, CACHE_LINE, POINTWISE, Layer, Place, pool_layer
from jdl_kernels.cpu.tensors import Array, Tensor
from jdl_kernels.cpu.weights import aligned_empty, pack

__all__ = [
    "ACTIVATIONS",
    "CACHE_LINE",
    "MAX_AXES",
    "OPERATIONS",
    "POINTWISE",
    "Array",
    "Layer",
    "Place",
    "Program",
    "Tensor",
    "aligned_empty",
    "batch_norm",
    "build_name",
    "conv2d",
    "convolution_layer",
    "frozen_norm",
    "input_gradient",
    "kernel_gradient",
    "max_pool",
    "max_pool_gradient",
    "pack",
    "pool_layer",
    "price_of_memory",
    "release_scratch",
    "resizer",
    "suppress",
    "thread_count",
    "unavailable",
    "why_unsupported",
]
