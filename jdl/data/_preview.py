"""A batch as one image."""

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image

from jdl._base.detector import DetectorSpec
from jdl._base.errors import JdlError
from jdl._images import fonts
from jdl._images.drawing import class_colour
from jdl._tasks import ALL, Instances, no_shapes
from jdl.data._batches import Batch

_GAP = 4


def draw_batch(batch: Batch, names: Sequence[str] | None = None, spec: DetectorSpec | None = None) -> Image.Image:
    """Returns the batch's images in a grid, with their objects: what the network is asked to learn.

    Args:
        batch: a `Batch`.
        names: the class names; by default their numbers.
        spec: the one that the batch was made with, whose normalisation is undone.

    Example:
        >>> batch = jdl.data.Batch(np.zeros((2, 256, 320, 3)), np.zeros((2, 1, 4)), np.full((2, 1), -1))
        >>> jdl.data.draw_batch(batch).size
        (644, 256)
    """
    images, boxes, labels, *targets = map(np.asarray, batch)
    if spec is not None:
        images = (images * np.array(spec.std) + spec.mean)[..., :: -1 if spec.bgr else 1]
    elif np.abs(images - 0.5).max() > 0.6:
        raise JdlError("draw_batch: these pixels are not from 0 to 1; pass the spec that the batch was made with")
    task = next((each for each in ALL.values() if each.batch is type(batch)), ALL["detect"])
    count, height, width, _ = images.shape
    size = height, width
    zoom = math.ceil(256 / max(height, width))
    columns = math.ceil(math.sqrt(count))
    width = zoom * width
    height = zoom * height
    sheet = Image.new("RGB", (columns * (width + _GAP) - _GAP, -(-count // columns) * (height + _GAP) - _GAP), "white")
    for index, (pixels, is_real) in enumerate(zip(images, labels >= 0, strict=True)):
        colours = np.broadcast_to(pixels.clip(0, 1) * 255, (*size, 3)).round().astype(np.uint8)
        image = Image.fromarray(colours).resize((width, height), Image.Resampling.NEAREST)
        classes = labels[index, is_real]
        shapes = task.from_targets(targets[0][index, is_real], size) if targets else no_shapes(len(classes))
        objects = Instances(task, boxes[index, is_real] * (size[::-1] * 2), classes, np.ones(len(classes)), shapes)
        shown = [str(each) if names is None else fonts.legible(str(names[each]), each) for each in classes.tolist()]
        task.draw(image, objects.transform((zoom, zoom)), shown, list(map(class_colour, classes.tolist())))
        sheet.paste(image, (index % columns * (width + _GAP), index // columns * (height + _GAP)))
    return sheet
