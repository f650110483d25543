"""Models by name, and the one way in and out of files. `catalogue` and `fetching` do not import JAX."""
