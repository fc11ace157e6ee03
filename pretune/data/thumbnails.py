"""An image as a page shows it: as the model sees it, small, and without its metadata."""

import io
from typing import Literal

from pretune.data.dataset import Example
from pretune.data.decoding import decode
from pretune.data.files import is_video
from pretune.data.inspection import decode_video
from pretune.data.pixel_range import PixelRules
from pretune.errors import InputError

# JPEG would smear an image as small as a digit.
_TINY = 32

Format = Literal["png", "jpeg"]


def thumbnail(example: Example, pixels: PixelRules, side: int) -> tuple[bytes, Format] | None:
    """Return a file and its format, unless the image is broken."""
    try:
        content = example.read()
        image = decode_video(content, 1)[0] if is_video(example.name) else decode(content, pixels)
    except InputError:
        raise
    except Exception:  # decoders raise nearly every type on a damaged file
        return None
    image.thumbnail((side, side))
    image.info.clear()  # a photo's comment and colour profile would go into the page
    kind: Format = "png" if max(image.size) <= _TINY else "jpeg"
    image.save(file := io.BytesIO(), kind, quality=82)
    return file.getvalue(), kind
