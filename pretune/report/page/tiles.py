"""Thumbnails of a search's images. These alone need the data."""

import io
from pathlib import Path

from pretune.data.dataset import SPLITS, Example
from pretune.data.decoding import decode
from pretune.data.files import is_video
from pretune.data.pixel_range import PixelRules
from pretune.data.reading import Reading
from pretune.data.sources import is_path, load_dataset
from pretune.data.video import decode_video
from pretune.errors import InputError, cause_of
from pretune.observer import Observer
from pretune.report.page.blocks import Paragraph, Tile

_SIDE = 160
# JPEG would smear an image as small as a digit.
_TINY = 32


def examples_in(source: str, reading: Reading, observer: Observer) -> dict[str, Example]:
    """Return them by path, from every split, since files that were added since the search may move the cut."""
    if is_path(source) and not Path(source).exists():
        raise InputError(f"there is nothing at {source}")
    observer.stage(f"Reading {source}")
    dataset = load_dataset(source, reading)
    return {example.name: example for split in SPLITS for example in getattr(dataset, split)}


def tile_of(example: Example, pixels: PixelRules, truth: str, mistake: str) -> Tile | None:
    try:
        content = example.read()
        image = decode_video(content, 1)[0] if is_video(example.name) else decode(content, pixels)
    except InputError:
        raise
    except Exception:  # decoders raise nearly every type on a damaged file
        return None
    image.thumbnail((_SIDE, _SIDE))
    image.info.clear()  # a photo's comment and colour profile would go into the page
    tiny = max(image.size) <= _TINY
    image.save(file := io.BytesIO(), "PNG" if tiny else "JPEG", quality=82)
    return Tile(file.getvalue(), "png" if tiny else "jpeg", example.name, truth, mistake)


def left_out(name: str, error: Exception, observer: Observer) -> Paragraph:
    why = f"The images of {name} are left out: {cause_of(error)}. If they have moved, give them with --data."
    observer.note(why)
    return Paragraph(why, "quiet")
