"""How a convolution or a pool moves over its input."""

from typing import NamedTuple

Shape = tuple[int, ...]


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def power_of_two(size: int, minimum: int, maximum: int) -> int:
    """The smallest power of two that covers the size, clipped to the bounds."""
    return min(max(1 << (size - 1).bit_length(), minimum), maximum)


class Geometry(NamedTuple):
    """One entry for each spatial axis. Padding is (before, after)."""

    strides: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    dilation: tuple[int, ...]
    groups: int = 1

    def output_size(self, size: Shape, window: Shape) -> Shape:
        """The spatial size of the output; below 1 where the window does not fit."""
        return tuple(
            (length + sum(padding) - (extent - 1) * dilation - 1) // stride + 1
            for length, extent, stride, padding, dilation in zip(
                size, window, self.strides, self.padding, self.dilation, strict=True
            )
        )

    def output_shape(self, x: Shape, kernel: Shape) -> Shape:
        """The shape of a convolution of a channels-last input with an ...IO kernel."""
        return (x[0], *self.output_size(x[1:-1], kernel[:-2]), kernel[-1])
