"""Changes of hue, saturation and exposure."""

import numpy as np


def shift_hsv(planes: np.ndarray, turn: float, saturation: float, exposure: float) -> np.ndarray:
    """Takes float32 [3, H, W] or [1, H, W] in [0, 1]. S and V are multiplied, and stop at 1."""
    if len(planes) == 1 or (turn, saturation) == (0, 1) == (turn, exposure):
        return np.minimum(planes * exposure, 1)
    red, green, blue = planes
    value = planes.max(0)
    least = planes.min(0)
    chroma = value - least
    # In sixths of a turn from red. On the way to cyan one channel after another moves by the whole chroma.
    hue = ((value - red) + (green - least) + (blue - least)) / (chroma + 1e-12)
    hue = np.copysign(hue, green - blue) + 6 * turn
    new_value = np.minimum(value * exposure, 1)
    new_chroma = np.minimum(chroma * saturation / (value + 1e-12), 1) * new_value
    result = np.empty_like(planes)
    for plane, centre in zip(result, (0, 2, 4), strict=True):
        away = hue - centre
        away -= 6 * np.rint(away / 6)
        np.subtract(new_value, new_chroma * (np.abs(away) - 1).clip(0, 1), out=plane)
    return result
