"""A batch as one image."""

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from jdl._images import fonts
from jdl._images.drawing import class_colour
from jdl.data._batches import Batch

_GAP = 4


def draw_batch(batch: Batch, names: Sequence[str] | None = None) -> Image.Image:
    """Returns the batch's images in a grid, with their boxes: what the network is asked to learn.

    Args:
        batch: a `Batch`.
        names: the class names; by default their numbers.

    Example:
        >>> batch = jdl.data.Batch(np.zeros((2, 256, 320, 3)), np.zeros((2, 1, 4)), np.full((2, 1), -1))
        >>> jdl.data.draw_batch(batch).size
        (644, 256)
    """
    count, height, width, _ = batch.images.shape
    zoom = math.ceil(256 / max(height, width))
    columns = math.ceil(math.sqrt(count))
    width = zoom * width
    height = zoom * height
    sheet = Image.new("RGB", (columns * (width + _GAP) - _GAP, -(-count // columns) * (height + _GAP) - _GAP), "white")
    for index, (pixels, boxes, labels) in enumerate(zip(*map(np.asarray, batch), strict=True)):
        colours = np.broadcast_to(pixels.clip(0, 1) * 255, (*pixels.shape[:2], 3)).round().astype(np.uint8)
        image = Image.fromarray(colours).resize((width, height), Image.Resampling.NEAREST)
        pen = ImageDraw.Draw(image)
        for box, label in zip(boxes[labels >= 0] * np.tile(image.size, 2), labels[labels >= 0].tolist(), strict=True):
            colour = class_colour(label)
            name = str(label) if names is None else fonts.legible(str(names[label]), label)
            pen.rectangle(box.tolist(), outline=colour, width=2)
            fonts.write(pen, (box[0] + 3, box[1] + 2), name, 11, colour, outline=1)
        sheet.paste(image, (index % columns * (width + _GAP), index // columns * (height + _GAP)))
    return sheet
