"""HEIC, which phones save by default. Reading it needs pillow-heif, which is optional."""

import io
from functools import cache
from importlib.util import find_spec

from PIL import Image

from pretune.errors import UnusableImageError

ENDINGS = (".heic", ".heif", ".hif")
REMEDY = "Run 'pip install pillow-heif', or save it as JPEG"
_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx")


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
