"""Vectorised, threaded kernels in C++, called through XLA's FFI."""

from jdl_kernels.cpu.algorithms import Allowed, convolution_layer, int8_saving, price_of_memory
from jdl_kernels.cpu.forward import MAX_WINDOW, conv2d, max_pool, why_unsupported
from jdl_kernels.cpu.gradients import input_gradient, kernel_gradient, max_pool_gradient
from jdl_kernels.cpu.host import resizer, suppress
from jdl_kernels.cpu.library import build_name, release_scratch, unavailable
from jdl_kernels.cpu.loops import MAX_AXES
from jdl_kernels.cpu.normalization import batch_norm, frozen_norm
from jdl_kernels.cpu.products import offered_products, speeds
from jdl_kernels.cpu.program import ProgramBuilder
from jdl_kernels.cpu.steps import ACTIVATIONS, ALIGNMENT, CACHE_LINE, POINTWISE, Place, Rounding, StepSpec, pool_layer
from jdl_kernels.cpu.tensors import Array, Tensor
from jdl_kernels.cpu.weights import aligned_empty, pack
from jdl_kernels.threads import thread_count

__all__ = [
    "ACTIVATIONS",
    "ALIGNMENT",
    "CACHE_LINE",
    "MAX_AXES",
    "MAX_WINDOW",
    "POINTWISE",
    "Allowed",
    "Array",
    "Place",
    "ProgramBuilder",
    "Rounding",
    "StepSpec",
    "Tensor",
    "aligned_empty",
    "batch_norm",
    "build_name",
    "conv2d",
    "convolution_layer",
    "frozen_norm",
    "input_gradient",
    "int8_saving",
    "kernel_gradient",
    "max_pool",
    "max_pool_gradient",
    "offered_products",
    "pack",
    "pool_layer",
    "price_of_memory",
    "release_scratch",
    "resizer",
    "speeds",
    "suppress",
    "thread_count",
    "unavailable",
    "why_unsupported",
]
