"""Opening images before any is used, to learn which are broken and which are the same picture."""

import hashlib
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from PIL import UnidentifiedImageError

from pretune.cache import open_cache
from pretune.data.dataset import Example
from pretune.data.decoding import decode
from pretune.data.files import is_video
from pretune.data.video import decode_video
from pretune.errors import InputError, cause_of

Progress = Callable[[int, int], None]

# Each thread holds one decoded image, and a batch's files are in memory together.
DECODING_THREADS = min(16, os.cpu_count() or 1)
_BATCH = 32
_FRAMES_COMPARED = 4


@dataclass(frozen=True, slots=True)
class Picture:
    example: Example
    digest: str = ""
    """The hash of the file's bytes."""
    pixels: bytes = b""
    """The hash of what it shows, which is the same under another name, other metadata or a lossless format."""
    fault: str | None = None


def inspect(examples: Sequence[Example], progress: Progress) -> list[Picture]:
    """Decode every image whole, since one that is cut short has a sound header. Sound ones are remembered."""
    pictures: list[Picture] = []
    with open_cache("pictures-v1", "checks of image files") as cache, ThreadPoolExecutor(DECODING_THREADS) as pool:
        for first in range(0, len(examples), _BATCH):
            progress(first, len(examples))
            read = list(pool.map(_read, examples[first : first + _BATCH]))
            known = [cache.get(picture.digest.encode()) for picture, _ in read]
            batch = list(pool.map(_look, read, known))
            cache.add(
                (picture.digest.encode(), picture.pixels)
                for picture, pixels in zip(batch, known, strict=True)
                if picture.pixels and not pixels
            )
            pictures += batch
    progress(len(examples), len(examples))
    return pictures


def faults(pictures: Sequence[Picture]) -> list[str]:
    return [f"{picture.example.location}: {picture.fault}" for picture in pictures if picture.fault]


def _read(example: Example) -> tuple[Picture, bytes]:
    try:
        file = example.read()
    except (OSError, ValueError) as error:
        return Picture(example, fault=getattr(error, "strerror", None) or cause_of(error)), b""
    return Picture(example, hashlib.sha256(file).hexdigest()), file


def _look(read: tuple[Picture, bytes], pixels: bytes | None) -> Picture:
    picture, file = read
    if picture.fault:
        return picture
    try:
        if pixels is None:
            images = decode_video(file, _FRAMES_COMPARED) if is_video(picture.example.name) else [decode(file)]
            pixels = hashlib.sha256(b"".join(repr(each.size).encode() + each.tobytes() for each in images)).digest()
    except UnidentifiedImageError:
        return Picture(picture.example, fault="not an image" if file else "an empty file")
    except (MemoryError, InputError):
        raise
    except Exception as error:  # decoders raise nearly every type on a damaged file
        return Picture(picture.example, fault=getattr(error, "strerror", None) or cause_of(error))
    return Picture(picture.example, picture.digest, pixels)
