"""What a module must know of the linen model that `nnx.bridge.to_linen` has put it in."""

from flax.nnx.bridge.wrappers import current_linen_module


def statistics_are_fixed() -> bool:
    """True in an `apply` that may not change "batch_stats", which is how linen runs a model for inference.

    The bridge builds its module afresh for every call, so `eval()` cannot reach it.
    """
    parent = current_linen_module()
    return parent is not None and not parent.is_mutable_collection("batch_stats")
