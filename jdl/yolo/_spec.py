"""How an anchor-free network detects and trains."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

from jdl import ops
from jdl._base import checks
from jdl._base.detector import DetectorSpec
from jdl._base.errors import ShapeError

STRIDES = (8, 16, 32)


# These are dataclasses so that two specs compare equal, and jit compiles a model once.
@dataclasses.dataclass(frozen=True)
class Decoder:
    strides: tuple[int, ...]

    def __call__(self, outputs: Sequence[jax.Array], size: tuple[int, int]) -> tuple[jax.Array, jax.Array]:
        return ops.decode_anchor_free(outputs[0], outputs[1], size, strides=self.strides)


@dataclasses.dataclass(frozen=True)
class Loss:
    strides: tuple[int, ...]
    one_to_one: bool

    def __call__(
        self, outputs: Sequence[jax.Array], boxes: jax.Array, labels: jax.Array, size: tuple[int, int]
    ) -> dict[str, jax.Array]:
        def terms(first: int, **options: Any) -> dict[str, jax.Array]:
            logits = outputs[first], outputs[first + 1]
            return ops.task_aligned_loss(*logits, boxes, labels, size, strides=self.strides, **options)._asdict()

        if not self.one_to_one:
            return terms(0)
        many = terms(len(outputs) // 2) if len(outputs) >= 4 else {}  # a head may have extra outputs
        return {f"one_to_one_{name}": term for name, term in terms(0, top_k=7, keep=1).items()} | many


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
    usual: dict[str, Any] = {"letterbox": "centred", "pad_value": 114 / 255, "align_corners": False}
    functions: dict[str, Any] = {"decode": Decoder(tuple(strides)), "loss": Loss(tuple(strides), not nms)}
    return DetectorSpec(input_shape=(height, width, channels), nms=nms, **usual | functions | options)
