"""From an image file to the RGB picture that a person would see."""

import io

import numpy as np
from PIL import Image, ImageOps

# Not every format that Pillow knows: for some it would run another program on the file.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF")


def decode(file: bytes, *, as_published: bool = False) -> Image.Image:
    """The published code only converts to RGB, and so ignores rotation and transparency."""
    image = Image.open(io.BytesIO(file), formats=_FORMATS)
    return image.convert("RGB") if as_published else as_seen(image)


def as_seen(image: Image.Image) -> Image.Image:
    """Return a copy that is upright, has 8 bits a channel, and lies on white where it was transparent."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion would clip all above 255 to white
        values = np.nan_to_num(np.asarray(image, np.float64), posinf=0, neginf=0)
        # Signed, 32-bit and floating-point pixels have no agreed white.
        low, high = (0, 65535) if image.mode.startswith("I;16") else (values.min(), values.max())
        image = Image.fromarray(((values - low) * 255 / (high - low or 1)).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
