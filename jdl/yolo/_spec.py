"""How an anchor-free network detects and trains."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jdl import ops
from jdl._base import checks
from jdl._base.detector import DetectorSpec
from jdl._base.errors import JdlError, ShapeError
from jdl._modules.building import keypoint_shape
from jdl._modules.trainable import Refit, refit_decoder
from jdl._tasks.anchor_free import COCO_KEYPOINTS, STRIDES, ULTRALYTICS_PIXELS, AnchorFree, AnchorFreeDecoder


def detector_spec(
    input_shape: Sequence[int],
    *,
    strides: Sequence[int] = STRIDES,
    task: str = "detect",
    keypoints: tuple[int, int] = COCO_KEYPOINTS,
    sigmas: Sequence[float] | None = None,
    nms: bool = True,
    **options: Any,
) -> DetectorSpec:
    """Lets jdl detect with and train an anchor-free network of your own, with `jdl.ops.task_aligned_loss`.

    The network returns what a `jdl.nn.DecoupledHead` with the same task does. By default it takes RGB from 0 to
    1, resized as OpenCV does it and centred on a grey of 114.

    Args:
        input_shape: (height, width, channels) of the input.
        strides: the stride of each map that the head reads.
        task: "detect", "segment", "pose" or "obb".
        keypoints: for "pose", the number of points and the values of each, as the head has them.
        sigmas: for "pose", each point's tolerance in the loss; by default COCO's for (17, 3), and else 1 / points.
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
    keypoints = keypoint_shape("detector_spec", keypoints)
    if task != "pose" and (keypoints != COCO_KEYPOINTS or sigmas is not None):
        raise JdlError(f"detector_spec: keypoints and sigmas are for task='pose', and not for {task!r}")
    if sigmas is not None and (len(sigmas) != keypoints[0] or min(sigmas) <= 0):
        raise JdlError(f"detector_spec: sigmas must be {keypoints[0]} positive numbers, one for each keypoint")
    head = AnchorFree(task, tuple(strides), not nms, keypoints, None if sigmas is None else tuple(map(float, sigmas)))
    fields: dict[str, Any] = ULTRALYTICS_PIXELS | {"decode": head.decode, "loss": head.loss} | options
    return DetectorSpec(input_shape=(height, width, channels), task=task, nms=nms, **fields)


@refit_decoder.register
def _for_task(decode: AnchorFreeDecoder, spec: DetectorSpec, refit: Refit) -> DetectorSpec:
    old, new = decode.head, decode.head.for_task(refit.task, refit.skeleton)
    if spec.loss != old.loss:  # A user's own loss stays, and knows only its own task.
        if (old.task, old.keypoints) != (new.task, new.keypoints):
            raise JdlError(f"train: the model has a loss of your own for {old.task!r}, so jdl cannot replace its head")
        return spec
    return dataclasses.replace(spec, task=new.task, decode=new.decode, loss=new.loss)
