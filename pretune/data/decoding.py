"""From an image file to the RGB picture that a person would see."""

import io
import struct
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, PngImagePlugin

from pretune.data.heic import is_heic, open_heic
from pretune.data.pixel_range import Extent, PixelScale
from pretune.data.sizes import manageable
from pretune.errors import UnusableImageError

# At its own limit of 1 MB, Pillow calls a PNG with a printer's colour profile or an editor's history broken.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY)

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


def open_image(file: bytes) -> Image.Image:
    try:
        image = open_heic(file) if is_heic(file) else Image.open(io.BytesIO(file), formats=_FORMATS)
    except Image.DecompressionBombError:
        limit = 2 * (Image.MAX_IMAGE_PIXELS or 0) / 1e6
        raise UnusableImageError(f"it has more than {limit:.0f} megapixels. Make it smaller") from None
    return manageable(image, may_change=True)


def decode(file: bytes, scale: PixelScale = None, *, as_published: bool = False) -> Image.Image:
    """The published code only converts to RGB, and so ignores rotation and transparency."""
    image = open_image(file)
    return image.convert("RGB") if as_published else as_seen(image, scale)


def as_seen(image: Image.Image, scale: PixelScale = None) -> Image.Image:
    """Return a copy that is upright, has 8 bits a channel, and lies on white where it was transparent."""
    image.load()
    # Pillow's `exif_transpose` also rewrites the other tags, and so fails on a sound photo with one odd tag.
    with suppress(KeyError, SyntaxError, ValueError, TypeError, OSError, struct.error):
        image = image.transpose(_UPRIGHTING[image.getexif()[ExifTags.Base.Orientation]])
    if extent := extent_of(image):
        image = _eight_bits(image, *extent.range_under(scale))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def extent_of(image: Image.Image) -> Extent | None:
    """Return `None` for an image of 8 bits a channel."""
    if not image.mode.startswith(("I", "F")):
        return None
    values = _values(image)
    return Extent(float(values.min()), float(values.max()), is_real=image.mode == "F")


def _eight_bits(image: Image.Image, black: float, white: float) -> Image.Image:
    """Pillow's own conversion would clip all above 255 to white."""
    greys = (_values(image) - black) * 255 / (white - black or 1)
    return Image.fromarray(greys.round().clip(0, 255).astype(np.uint8))


def _values(image: Image.Image) -> NDArray[np.float64]:
    return np.nan_to_num(np.asarray(image, np.float64), posinf=0, neginf=0)
