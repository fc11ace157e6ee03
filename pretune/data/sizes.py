"""Images that are too large or too thin to be decoded and resized as they are."""

import math
import threading

from PIL import Image

from pretune.errors import UnusableImageError

_WHOLE_PIXELS = 100_000_000
_REDUCED_PIXELS = 16_000_000
_MOST_BYTES = 1_000_000_000
# The shorter side is scaled up to the model's, and the longer one with it.
_MOST_ELONGATION = 1000
_one_at_a_time = threading.Lock()


def allow_large_images() -> None:
    """Pillow's own limit refuses the photos of 200-megapixel phones. Only pretune's own processes call this."""
    Image.MAX_IMAGE_PIXELS = 250_000_000  # it refuses from twice this


def check_shape(width: int, height: int) -> None:
    if max(width, height) > _MOST_ELONGATION * min(width, height):
        raise UnusableImageError(
            f"at {width:,} x {height:,} pixels, it is over {_MOST_ELONGATION:,} times as long as it is wide. Crop it"
        )


def manageable(image: Image.Image, *, may_change: bool, memory: float = math.inf) -> Image.Image:
    """Return the image, or above 100 megapixels a smaller one. A JPEG that `may_change` is never decoded in full."""
    check_shape(*image.size)
    width, height = image.size
    if width * height <= _WHOLE_PIXELS:
        return image
    scale = math.sqrt(_REDUCED_PIXELS / (width * height))
    size = math.ceil(scale * width), math.ceil(scale * height)
    if may_change:
        image.draft(None, size)
    needed = image.width * image.height * _bytes_a_pixel(image.mode)
    if needed > min(_MOST_BYTES, memory / 4):
        raise UnusableImageError(
            f"at {width:,} x {height:,} pixels, it would take {needed / 1e9:.1f} GB to decode. "
            "Make it smaller, or save it as JPEG"
        )
    with _one_at_a_time:
        image.load()  # which may turn it
        factor = math.sqrt(_REDUCED_PIXELS / (image.width * image.height))
        # Unlike the other filters this takes every mode without a copy, and the model's own resizing smooths it.
        return image.resize((round(factor * image.width), round(factor * image.height)), Image.Resampling.NEAREST)


def _bytes_a_pixel(mode: str) -> int:
    """As Pillow holds them."""
    return 1 if mode in ("1", "L", "P") else 2 if mode.startswith("I;16") else 4
