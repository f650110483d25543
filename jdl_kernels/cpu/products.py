"""The ways in which the kernels multiply, and how fast this processor is at each. See src/products.h."""

import enum
import functools
from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np

from jdl_kernels.cpu.library import library


class Product(enum.IntEnum):
    FLOAT32 = 0
    BFLOAT16 = 1
    INT16 = 2
    FUSED_INT16 = 3  # in one instruction, as with VNNI
    INT8 = 4

    @functools.cached_property
    def dtype(self) -> np.dtype:
        """The dtype of its packed weights."""
        return jnp.dtype(self.name.lower().removeprefix("fused_"))

    @property
    def values_per_word(self) -> int:
        return 4 // self.dtype.itemsize

    @property
    def has_integers(self) -> bool:
        return self >= Product.INT16


Speeds = Mapping[Product, float]  # multiply-adds in the time of float32's one

# Without VNNI, an addition follows each product and shares its ports. int16 gains a little beyond its instruction,
# since its tiles take half the cache.
NOMINAL_SPEEDS = {
    Product.FLOAT32: 1,
    Product.BFLOAT16: 1.9,
    Product.INT16: 1.35,
    Product.FUSED_INT16: 2.3,
    Product.INT8: 4,
}


@functools.cache
def offered_products() -> tuple[Product, ...]:
    """Returns the products that this processor can run, in the loaded build."""
    return tuple(product for product in Product if library().functions.jdl_is_offered(product))


@functools.cache
def speeds() -> Speeds:
    """Returns the products that are worth using here.

    bfloat16's instruction runs as often as float32's on some processors, and half as often or less on others, which no
    flag says. So it is timed. The answer is only yes or no, so that every process makes the same choices.
    """
    found = {product: NOMINAL_SPEEDS[product] for product in offered_products()}
    if Product.BFLOAT16 in found:
        plain, halves = map(
            max, zip(*((_rate(Product.FLOAT32), _rate(Product.BFLOAT16)) for _ in range(4)), strict=True)
        )
        if halves < 0.7 * plain:
            del found[Product.BFLOAT16]
    return found


def _rate(product: Product) -> float:
    return library().functions.jdl_instruction_rate(product)
