"""Images that Pillow does not take as they come: HEIC, which needs pillow-heif, and those too large or too thin."""

import io
import math
import threading
from functools import cache
from importlib.util import find_spec

from PIL import Image

from pretune.errors import UnusableImageError

ENDINGS = (".heic", ".heif", ".hif")
REMEDY = "Run 'pip install pillow-heif', or save it as JPEG"
_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx")

_WHOLE_PIXELS = 100_000_000
_REDUCED_PIXELS = 16_000_000
_MOST_BYTES = 1_000_000_000
# The shorter side is scaled up to the model's, and the longer one with it.
_MOST_ELONGATION = 1000
_one_at_a_time = threading.Lock()


@cache
def is_readable() -> bool:
    return find_spec("pillow_heif") is not None


def is_heic(file: bytes) -> bool:
    """Its first box lists its brands. The name says nothing, since apps call such files JPEG."""
    box = file[8 : min(int.from_bytes(file[:4]), 256)]
    return file[4:8] == b"ftyp" and any(brand in box for brand in _BRANDS)


def open_heic(file: bytes) -> Image.Image:
    if not is_readable():
        raise UnusableImageError(f"it is HEIC. {REMEDY}")
    from pillow_heif import HeifImageFile

    try:
        image: Image.Image = HeifImageFile(io.BytesIO(file))
    except SyntaxError as error:
        raise UnusableImageError("it is HEIC, but cannot be decoded. Save it as JPEG from the original") from error
    return image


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
