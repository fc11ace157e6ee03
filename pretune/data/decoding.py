"""From an image file to the RGB picture that a person would see."""

import io
import struct
from contextlib import suppress

import numpy as np
from PIL import ExifTags, Image

# Not every format that Pillow knows: for some it would run another program on the file.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF")

_UPRIGHTING = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# Cameras and microscopes often keep 12 bits in 16. On the full scale such an image would be black.
_WHITES = (255, 4095, 65535)


def decode(file: bytes, *, as_published: bool = False) -> Image.Image:
    """The published code only converts to RGB, and so ignores rotation and transparency."""
    image = Image.open(io.BytesIO(file), formats=_FORMATS)
    return image.convert("RGB") if as_published else as_seen(image)


def as_seen(image: Image.Image) -> Image.Image:
    """Return a copy that is upright, has 8 bits a channel, and lies on white where it was transparent."""
    image.load()
    # Pillow's `exif_transpose` also rewrites the other tags, and so fails on a sound photo with one odd tag.
    with suppress(KeyError, SyntaxError, ValueError, TypeError, OSError, struct.error):
        image = image.transpose(_UPRIGHTING[image.getexif()[ExifTags.Base.Orientation]])
    if image.mode.startswith(("I", "F")):
        image = _eight_bits(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion would clip all above 255 to white."""
    values = np.nan_to_num(np.asarray(image, np.float64), posinf=0, neginf=0)
    low, high = values.min(), values.max()
    if image.mode != "F" and low >= 0 and high <= _WHITES[-1]:
        low, high = 0, next(white for white in _WHITES if high <= white)
    return Image.fromarray(((values - low) * 255 / (high - low or 1)).round().astype(np.uint8))
