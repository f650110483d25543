"""The position embeddings and the first queries of a DETR."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jdl._backend.sharding import per_shard
from jdl._backend.windows import Size
from jdl._base import checks
from jdl._base.errors import JdlError, ShapeError


def sine_position_embedding(
    size: Size, features: int, *, rule: str = "rt_detr", temperature: float = 10000.0
) -> np.ndarray:
    """Encodes each pixel's row and column as sines and cosines (Carion et al., 2020, arXiv:2005.12872).

    The first half of the features encodes the row, and the second the column. Frequency j of features / 4 is
    temperature ** (-4 j / features). The result depends only on sizes, so it is a NumPy array, and a constant under
    jit. The rules are those of Hugging Face's transformers, for pixel i of n:

        rule                 position               order within a half
        "rt_detr"            i                      all the sines, then all the cosines
        "detr"               2 pi (i + 1) / n       a sine and a cosine for each frequency
        "deformable_detr"    2 pi (i + 0.5) / n     the same

    Args:
        size: the map's (height, width).
        features: the length of each embedding, a multiple of 4.
        rule: a name from the table.
        temperature: the greater it is, the longer the longest wave.

    Returns:
        [height, width, features], in float32.

    Example:
        >>> print(jdl.ops.sine_position_embedding((1, 2), 4)[0].round(2))
        [[0.   1.   0.   1.  ]
         [0.   1.   0.84 0.54]]
    """
    op = "sine_position_embedding"
    checks.choice(op, "rule", rule, ("rt_detr", "detr", "deformable_detr"))
    height, width = checks.per_axis(op, "size", size, 2)
    if checks.positive(op, "features", features) % 4:
        raise JdlError(f"{op}: features must be a multiple of 4, not {features}")
    if not temperature > 0:
        raise JdlError(f"{op}: temperature must be positive, not {temperature!r}")
    frequencies = float(temperature) ** (-4 * np.arange(features // 4) / features)

    def encode(length: int) -> np.ndarray:
        positions = np.arange(length, dtype=float)
        if rule != "rt_detr":
            positions = 2 * math.pi * (positions + (1 if rule == "detr" else 0.5)) / length
        phases = np.outer(positions, frequencies)
        return np.stack([np.sin(phases), np.cos(phases)], 1 if rule == "rt_detr" else 2).reshape(length, -1)

    return np.concatenate(np.broadcast_arrays(encode(height)[:, None], encode(width)[None]), 2, dtype=np.float32)


def select_queries(class_logits: jax.Array, *arrays: jax.Array, count: int) -> tuple[jax.Array, ...]:
    """Selects the cells with the best class logits, as a decoder's first queries (Zhao et al., 2023, arXiv:2304.08069).

    Gradients pass to the selected rows. RT-DETR stops them on the features and boxes that it gives to its decoder.

    Args:
        class_logits: [N, K, classes].
        *arrays: whatever else each cell has, such as its features and its box, each [N, K, ...].
        count: the number of queries, at most K.

    Returns:
        The selected rows of `class_logits` and of each array, [N, count, ...], best first.

    Example:
        >>> logits, cells = jdl.ops.select_queries(jnp.array([[[0.0], [2.0], [1.0]]]), jnp.array([[0, 1, 2]]), count=2)
        >>> print(cells)
        [[1 2]]
    """
    op = "select_queries"
    class_logits = checks.floats(op, "class_logits", class_logits, "NKC")
    arrays = tuple(checks.array(op, f"array {index}", each) for index, each in enumerate(arrays))
    if any(each.shape[:2] != class_logits.shape[:2] for each in arrays):
        raise ShapeError(
            f"{op}: every array must start with the N and K of class_logits, {class_logits.shape[:2]}, but their "
            f"shapes are {[each.shape for each in arrays]}"
        )
    if checks.positive(op, "count", count) > class_logits.shape[1]:
        raise ShapeError(f"{op}: count is {count}, but there are only {class_logits.shape[1]} cells")

    def select(*arrays: jax.Array) -> tuple[jax.Array, ...]:
        best = jax.lax.top_k(jax.lax.stop_gradient(arrays[0]).max(2), count)[1]
        return tuple(jnp.take_along_axis(a, jnp.expand_dims(best, range(2, a.ndim)), 1, mode="clip") for a in arrays)

    return per_shard(select, class_logits, *arrays, batched=range(len(arrays) + 1))
