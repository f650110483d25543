"""What `detect` returns."""

import dataclasses
import io
import os
import sys
import weakref
from collections.abc import Callable, Sequence

import numpy as np
from PIL import Image

from jdl._images.drawing import draw
from jdl._images.reading import ImageLike

_images: "weakref.WeakKeyDictionary[Detections, Callable[[], ImageLike | None]]" = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True, eq=False)
class Detections:
    """The objects in one image, best first. A box may appear once for each of several classes.

    In a notebook, a result of `detect` is displayed on its image.

    Attributes:
        xyxy: [D, 4], as (x1, y1, x2, y2) in pixels of the upright image. Boxes are not clipped to it.
        confidence: [D], the score of each box.
        class_id: [D], the class of each box.
        names: the names of all the model's classes, if it knows them.

    Example:
        >>> len(jdl.Detections(np.array([[0.0, 0.0, 4.0, 3.0]]), np.array([0.9]), np.array([2])))
        1
    """

    xyxy: np.ndarray
    confidence: np.ndarray
    class_id: np.ndarray
    names: Sequence[str] | None = dataclasses.field(default=None, repr=False)

    def __len__(self) -> int:
        return len(self.confidence)

    def _repr_png_(self) -> bytes | None:
        image = _images[self]() if self in _images else None
        if image is None:
            return None
        drawn = draw(image, self)
        file = io.BytesIO()
        drawn.thumbnail((1024, 1024))
        drawn.save(file, "PNG")
        return file.getvalue()


def remember_image(found: Detections, image: ImageLike) -> None:
    """Outside a notebook, detections do not keep pixels alive: a list of them would hold a whole video."""
    in_notebook = "IPython" in sys.modules and sys.modules["IPython"].get_ipython() is not None
    if in_notebook or isinstance(image, str | os.PathLike):
        _images[found] = lambda: image
    elif isinstance(image, np.ndarray | Image.Image):
        _images[found] = weakref.ref(image)
