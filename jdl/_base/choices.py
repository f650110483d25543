"""Names that the command line lists without importing JAX."""

TASKS = ("detect", "segment", "pose", "obb")
