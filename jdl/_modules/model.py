"""The base class of the models that jdl builds and loads."""

from collections.abc import Sequence
from typing import Any

import jax
from flax import nnx

from jdl._base.detector import DetectorSpec, ModelInfo


class Model(nnx.Module):
    """What `jdl.load` returns: an NNX module from NHWC images to its raw outputs, which knows its own conventions.

    A model of your own need not subclass it. The two attributes are enough.

    Attributes:
        detector_spec: how `jdl.detect` and `jdl.train` use it, or None if it is no detector.
        class_names: the names of its classes, with an SSD's background first, or None.

    Example:
        >>> model = jdl.load("demo")
        >>> isinstance(model, jdl.Model), model.detector_spec.input_shape
        (True, (192, 256, 3))
    """

    detector_spec: DetectorSpec | None
    class_names: Sequence[str] | None = None

    def __call__(self, x: jax.Array) -> Any:
        """Returns the raw outputs, which `detector_spec.decode` takes.

        Args:
            x: [N, H, W, C], as `jdl.preprocess(image, model.detector_spec)` gives each image.
        """
        raise NotImplementedError

    def model_info(self) -> ModelInfo:
        """Returns what the rest of jdl asks of a model."""
        spec = self.detector_spec
        return ModelInfo(spec, self.class_names, spec.input_shape if spec else None)
