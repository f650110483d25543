"""Which images calibrate a model."""

import io

import numpy as np
from PIL import Image, ImageSequence

import jdl
from jdl._images.reading import read_pixels
from jdl.quantization._images import chosen_images


def greys(images, count):
    taken, total = chosen_images(images, count, False)
    return [read_pixels(each)[0, 0, 0] for each in taken], total


def test_frames_that_share_one_pil_image_stay_apart_and_bytes_are_one_image():
    first, *others = (Image.new("L", (6, 4), grey) for grey in (10, 90, 200))
    first.save(pages := io.BytesIO(), "TIFF", save_all=True, append_images=others)
    assert greys(ImageSequence.Iterator(Image.open(pages)), 8) == ([10, 90, 200], 3)
    first.save(file := io.BytesIO(), "PNG")
    assert greys(file.getvalue(), 8) == ([10], 1)


def test_a_long_stream_in_one_buffer_is_sampled_evenly():
    buffer = np.zeros((4, 6), np.uint8)
    assert greys((buffer.fill(grey) or buffer for grey in range(256)), 4) == ([0, 64, 128, 192], 256)


def test_a_lazy_data_set_is_not_read_whole():
    class Source:
        reads = 0

        def __len__(self):
            return 200

        def __getitem__(self, index):
            self.reads += 1
            return np.full((4, 6, 3), index, np.uint8), [[0, 0, 1, 1]], [0]

    assert greys(jdl.data.Dataset(source := Source(), ["cell"]), 4) == ([0, 50, 100, 150], 200)
    assert source.reads <= 5
