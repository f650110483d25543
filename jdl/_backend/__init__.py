"""What runs the ops: JAX primitives, the choice of kernel, sharding, and the formulas that kernels share."""
