"""Pools the inside of each box to a grid of fixed size."""

import functools
import numbers

import chex
import jax
import jax.numpy as jnp
from jax import lax

from jdl._backend.sampling import sample_bilinear, sum_in_turn
from jdl._backend.sharding import per_shard
from jdl._backend.windows import Size
from jdl._base import checks
from jdl._base.errors import JdlError, ShapeError

_MAX_PARTIAL_SUMS = 2**22  # in memory at once for one image, with the adaptive ratio
# Adaptive samples lie more than half a pixel apart, so four at most touch one pixel. Two more allow for rounding.
_MAX_SAMPLES_PER_PIXEL = 6


def roi_align(
    x: jax.Array,
    boxes: jax.Array,
    output_size: Size,
    *,
    aligned: bool,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
) -> jax.Array:
    """Divides each box into bins, and averages bilinear samples of x in each (He et al., 2017, arXiv:1703.06870).

    Along an axis, sample j of n in bin i lies at start + (i + (j + 0.5) / n) * size / bins. As in torchvision and
    ONNX, a sample up to one pixel outside the map reads the edge, and one further out counts as zero. Gradients reach
    the boxes too, which they do not in torchvision: `jax.lax.stop_gradient(boxes)` trains as it does.

    Args:
        x: the map, [N, H, W, C].
        boxes: [N, K, 4], as (x1, y1, x2, y2): K boxes for each image. Pad with any finite boxes.
        output_size: the number of bins: one integer, or (rows, columns).
        aligned: True puts the centre of pixel k at k + 0.5, as Detectron2 and ONNX's "half_pixel" do. False puts it
            at k and widens boxes to at least one pixel, as torchvision's default and ONNX's "output_half_pixel" do.
        spatial_scale: what takes the boxes to the map's pixels, such as 1 / 16 for a map at stride 16.
        sampling_ratio: n, the samples along each side of a bin. 0 or -1 adapts it to each box as ceil(size / bins).
            That is exact under jit too, with no limit on n, because each bin is then a weighted sum of the whole
            map. So its time grows with H * W, and a NaN in a channel reaches every box. A positive ratio reads only
            its samples, and is much faster on a large map.

    Returns:
        [N, K, *output_size, C], in the dtype of x.

    Example:
        >>> x = jnp.arange(8.0).reshape(1, 2, 4, 1)
        >>> print(jdl.ops.roi_align(x, jnp.array([[[0, 0, 4, 2]]]), (1, 2), aligned=True).ravel())
        [2.5 4.5]
    """
    x = checks.floats("roi_align", "x", x, "NHWC")
    boxes = checks.boxes("roi_align", "boxes", boxes)
    if boxes.ndim != 3 or boxes.shape[0] != x.shape[0]:
        raise ShapeError(f"roi_align: boxes must be [N, K, 4] for x of shape {x.shape}, not {boxes.shape}")
    if 0 in x.shape[1:3]:
        raise ShapeError(f"roi_align: x of shape {x.shape} has no pixels")
    bins = checks.per_axis("roi_align", "output_size", output_size, 2)
    if not isinstance(sampling_ratio, numbers.Integral) or sampling_ratio < -1:
        raise JdlError(f"roi_align: sampling_ratio must be a positive integer, or 0 or -1, not {sampling_ratio!r}")
    if isinstance(spatial_scale, numbers.Real) and not spatial_scale > 0:
        raise JdlError(f"roi_align: spatial_scale must be positive, not {spatial_scale!r}")
    boxes = boxes.astype(jnp.float64 if x.dtype == jnp.float64 else jnp.float32) * spatial_scale
    pool = functools.partial(_pool, bins=bins, ratio=int(sampling_ratio), aligned=bool(aligned))
    y = per_shard(pool, x, boxes, batched=(0, 1))
    chex.assert_shape(y, (*boxes.shape[:2], *bins, x.shape[3]))
    return y


@functools.partial(jax.jit, static_argnames=("bins", "ratio", "aligned"))
def _pool(x: jax.Array, boxes: jax.Array, bins: tuple[int, ...], ratio: int, aligned: bool) -> jax.Array:
    pool = functools.partial(_with_fixed_ratio, ratio=ratio) if ratio > 0 else _with_adaptive_ratio
    rows = _bins(boxes[..., 1], boxes[..., 3], bins[0], aligned)
    columns = _bins(boxes[..., 0], boxes[..., 2], bins[1], aligned)
    return jax.vmap(pool)(x, rows, columns).astype(x.dtype)


_Bins = tuple[jax.Array, jax.Array]  # along one axis: where each starts, [..., bins], and their size, [..., 1]


def _bins(start: jax.Array, end: jax.Array, count: int, aligned: bool) -> _Bins:
    size = (end - start if aligned else jnp.maximum(end - start, 1))[..., None] / count
    index = jnp.arange(count, dtype=start.dtype)[None, None]
    return start[..., None] - 0.5 * aligned + index * size, size


def _onto_map(positions: jax.Array, length: int) -> tuple[jax.Array, jax.Array]:
    """Returns the nearest positions on the map, and which were too far out to count."""
    return jnp.clip(positions, 0, length - 1), (positions < -1) | (positions > length)


def _with_fixed_ratio(image: jax.Array, rows: _Bins, columns: _Bins, ratio: int) -> jax.Array:
    def sample(down: jax.Array, across: jax.Array) -> jax.Array:
        y, y_outside = _onto_map((rows[0] + down * rows[1])[:, :, None, None], image.shape[0])
        x, x_outside = _onto_map((columns[0] + across * columns[1])[:, None, :, None], image.shape[1])
        return jnp.where(y_outside | x_outside, 0, sample_bilinear(image[:, :, None], y, x)[..., 0, :])

    places = (jnp.arange(ratio, dtype=rows[0].dtype) + 0.5) / ratio
    return sum_in_turn(sample, (places.repeat(ratio), jnp.tile(places, ratio)), image, rows[0]) / ratio**2


def _with_adaptive_ratio(image: jax.Array, rows: _Bins, columns: _Bins) -> jax.Array:
    height, width, channels = image.shape
    image = image.astype(rows[0].dtype)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def pool_box(box: tuple[_Bins, _Bins]) -> jax.Array:
        strips = jnp.einsum("ih,hwc->iwc", _pixel_weights(*box[0], height), image, precision="highest")
        return jnp.einsum("jw,iwc->ijc", _pixel_weights(*box[1], width), strips, precision="highest")

    boxes_at_once = max(_MAX_PARTIAL_SUMS // max(rows[0].shape[1] * width * channels, 1), 1)
    return lax.map(pool_box, (rows, columns), batch_size=boxes_at_once)


def _pixel_weights(starts: jax.Array, size: jax.Array, length: int) -> jax.Array:
    """Returns [bins, length]: the weight of each pixel along an axis in the mean of each bin's adaptive samples."""
    starts = starts[None, :, None]
    count = jnp.ceil(size[0])
    step = size[0] / jnp.maximum(count, 1)
    pixels = jnp.arange(length, dtype=starts.dtype)[None, None]
    first = jnp.clip(jnp.floor((pixels - 1 - starts) / jnp.maximum(step, 0.5) - 0.5), 0, jnp.maximum(count - 1, 0))
    samples = first + jnp.arange(_MAX_SAMPLES_PER_PIXEL, dtype=starts.dtype)[:, None, None]
    positions, outside = _onto_map(starts + (samples + 0.5) * step, length)
    before = jnp.floor(positions)
    share = positions - before
    weights = jnp.where(before == pixels, 1 - share, jnp.where(before + 1 == pixels, share, 0))
    return jnp.where(outside | (samples >= count), 0, weights).sum(0) / jnp.maximum(count, 1)
