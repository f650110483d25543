"""How an anchor-free network detects and trains."""

from collections.abc import Sequence
from typing import Any

from jdl import ops
from jdl._base import checks
from jdl._base.detector import DetectorSpec
from jdl._base.errors import ShapeError
from jdl._tasks.anchor_free import STRIDES, ULTRALYTICS_PIXELS, AnchorFree


def detector_spec(
    input_shape: Sequence[int], *, strides: Sequence[int] = STRIDES, nms: bool = True, **options: Any
) -> DetectorSpec:
    """Lets jdl detect with and train an anchor-free network of your own, with `jdl.ops.task_aligned_loss`.

    The network returns (box_logits, class_logits), as a `jdl.nn.DecoupledHead` does. By default it takes RGB from 0 to
    1, resized as OpenCV does it and centred on a grey of 114.

    Args:
        input_shape: (height, width, channels) of the input.
        strides: the stride of each map that the head reads.
        nms: False trains the head to predict each object once, so that it needs no NMS. In training mode the network
            may then return a second head's arrays as well, which is trained in the usual way.
        options: other fields of `jdl.DetectorSpec`, such as `letterbox`, `mean` and `std`.

    Example:
        >>> def model(x):
        ...     return jnp.full((1, 1, 4), 0.25), jnp.ones((1, 1, 1))
        >>> spec = jdl.yolo.detector_spec((8, 8, 3), strides=[8])
        >>> print(jdl.detect(jdl.for_inference(model, detector_spec=spec), np.zeros((40, 40))).xyxy)
        [[10. 10. 30. 30.]]
    """
    if not isinstance(input_shape, Sequence):
        raise ShapeError(f"detector_spec: input_shape must be (height, width, channels), not {input_shape!r}")
    height, width, channels = checks.per_axis("detector_spec", "input_shape", input_shape, 3)
    ops.grid_points((height, width), strides)  # checks the strides
    head = AnchorFree(strides=tuple(strides), one_to_one=not nms)
    fields = ULTRALYTICS_PIXELS | {"decode": head.decode, "loss": head.loss} | options
    return DetectorSpec(input_shape=(height, width, channels), nms=nms, **fields)
