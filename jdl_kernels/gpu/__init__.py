"""Pallas kernels for NVIDIA GPUs: `mosaic` for Hopper and later, and `triton` while JAX still has that lowering."""
