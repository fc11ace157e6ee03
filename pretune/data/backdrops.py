"""The first search's images, which pretune draws itself: a shape of one colour, on a backdrop of another.

The class is the backdrop's colour. CLIP knows all ten names, so New means something, but it often names the shape's.
"""

import io
import random

from pretune.data.dataset import Dataset, Example
from pretune.seeds import derive_seed

BACKDROPS = "backdrops"

_COLOURS = {
    "black": (20, 20, 20),
    "blue": (30, 70, 220),
    "brown": (125, 75, 35),
    "green": (30, 150, 50),
    "orange": (240, 140, 20),
    "pink": (240, 150, 190),
    "purple": (130, 40, 170),
    "red": (215, 30, 30),
    "white": (240, 240, 240),
    "yellow": (240, 225, 40),
}
_A_CLASS = {"train": 32, "val": 48, "test": 50}
_SIDE, _JITTER = 96, 12


def load_backdrops() -> Dataset:
    """They are the same on every machine, and for every seed."""
    train, val, test = (
        [
            _example(f"{split}/{name}/{number}.ppm", label)
            for label, name in enumerate(_COLOURS)
            for number in range(count)
        ]
        for split, count in _A_CLASS.items()
    )
    # A crop could leave only the shape.
    return Dataset(
        [*_COLOURS], train, val, test, template="a shape on a {} background.", augment="none", keeps_splits=True
    )


def _example(name: str, label: int) -> Example:
    import numpy as np
    from PIL import Image

    generator, colours = random.Random(derive_seed(name)), [*_COLOURS.values()]
    pair = colours.pop(label), generator.choice(colours)
    backdrop, shape = ([value + generator.randint(-_JITTER, _JITTER) for value in each] for each in pair)
    down, across = (abs(each - generator.randint(38, 58)) for each in np.mgrid[:_SIDE, :_SIDE])
    size, longer, shorter = generator.randint(22, 34), np.maximum(down, across), np.minimum(down, across)
    disc, square, diamond = down**2 + across**2 < size**2, longer < 0.85 * size, down + across < 1.2 * size
    inside = generator.choice([disc, square, diamond, (longer < size) & (shorter < 0.4 * size)])
    # PPM holds nothing but the pixels, so an image's hash does not depend on a compressor's version.
    Image.fromarray(np.where(inside[..., None], shape, backdrop).astype("uint8")).save(file := io.BytesIO(), "PPM")
    return Example(name, label, file.getvalue())
