"""Opening images before any is used, to learn which are broken and which are the same picture."""

import hashlib
import os
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from PIL import UnidentifiedImageError
from pydantic import TypeAdapter

from pretune.cache import open_cache
from pretune.data.dataset import Example
from pretune.data.decoding import Decoded, open_image
from pretune.data.files import is_video
from pretune.data.outliers import usual_range
from pretune.data.pixel_range import EACH, Extent, PixelRange, PixelRules
from pretune.data.video import decode_video
from pretune.errors import InputError, UnusableImageError, cause_of
from pretune.memory import memory_limit

Progress = Callable[[int, int], None]

# Each thread holds one decoded image, and a batch's files are in memory together.
DECODING_THREADS = min(16, os.cpu_count() or 1)
_BATCH = 32
_FRAMES_COMPARED = 4
_HASH_BYTES = hashlib.sha256().digest_size
_MARK_BYTES = 7  # which fit a signed 64-bit number
_EXTENT = TypeAdapter[Extent | None](Extent | None)
_Facts = tuple[Extent | None, PixelRange | None, str | None]
_FACTS = TypeAdapter[_Facts](_Facts)


@dataclass(frozen=True, slots=True)
class Picture:
    """An example after its file was opened, with what tells whether it is broken or a copy."""

    example: Example
    digest: str = ""
    """The hash of the file's bytes."""
    pixels: bytes = b""
    """The hash of what it shows, which is the same under another name, other metadata or a lossless format."""
    extent: Extent | None = None
    """Only an image of more than 8 bits has one. Its `pixels` are then those under a range of its own."""
    usual_range: PixelRange | None = None
    """Its extent without any outliers."""
    fourth_band: str | None = None
    """What that seems to be, if it has one."""
    fault: str | None = None
    has_remedy: bool = False
    """Whether the fault says what to do, since restoring the file would not help."""

    def likeness(self, rules: PixelRules) -> Hashable:
        """Return what its copies share. Under one range, the same pattern at another brightness is no copy."""
        return self.pixels if rules.pixel_range == EACH else (self.pixels, self.extent)

    @property
    def marks(self) -> tuple[int, int]:
        """Short forms of both hashes. Another decoder changes the first, and other metadata the second."""
        shown = hashlib.sha256(self.pixels + _EXTENT.dump_json(self.extent, exclude={"is_colour"})).digest()
        return int.from_bytes(shown[:_MARK_BYTES]), int.from_bytes(bytes.fromhex(self.digest)[:_MARK_BYTES])


def inspect(examples: Sequence[Example], progress: Progress, *, must_keep: bool = True) -> list[Picture]:
    """Decode every image whole, since one that is cut short has a sound header. Sound ones are remembered."""
    pictures: list[Picture] = []
    opening = open_cache("pictures-v3", "checks of image files", must_keep=must_keep)
    with opening as cache, ThreadPoolExecutor(DECODING_THREADS) as pool:
        for first in range(0, len(examples), _BATCH):
            progress(first, len(examples))
            read = list(pool.map(_read, examples[first : first + _BATCH]))
            known = [cache.get(picture.digest.encode()) or b"" for picture, _ in read]
            batch = list(pool.map(partial(_look, memory=memory_limit()), read, known))
            cache.add(
                (picture.digest.encode(), _entry_of(picture))
                for picture, entry in zip(batch, known, strict=True)
                if picture.pixels and not entry
            )
            pictures += batch
    progress(len(examples), len(examples))
    return pictures


def faults(pictures: Sequence[Picture]) -> list[str]:
    return [f"{picture.example.location}: {picture.fault}" for picture in pictures if picture.fault]


def remedy_for(broken: Sequence[Picture]) -> str:
    if not any(picture.has_remedy for picture in broken):
        return "Restore them"
    return "Do as each line says" + ("" if all(picture.has_remedy for picture in broken) else ", restore the others")


def _read(example: Example) -> tuple[Picture, bytes]:
    try:
        file = example.read()
    except (OSError, ValueError) as error:
        return Picture(example, fault=getattr(error, "strerror", None) or cause_of(error)), b""
    return Picture(example, hashlib.sha256(file).hexdigest()), file


def _entry_of(picture: Picture) -> bytes:
    return picture.pixels + _FACTS.dump_json((picture.extent, picture.usual_range, picture.fourth_band))


def _look(read: tuple[Picture, bytes], entry: bytes, memory: int) -> Picture:
    picture, file = read
    if picture.fault:
        return picture
    with suppress(ValueError):  # the cache lacks it, or its entry is damaged
        return Picture(picture.example, picture.digest, entry[:_HASH_BYTES], *_FACTS.validate_json(entry[_HASH_BYTES:]))
    try:
        if is_video(picture.example.name):
            images = decode_video(file, _FRAMES_COMPARED)
        else:
            decoded = Decoded.of(open_image(file), memory=memory)
            images = [decoded.seen(PixelRules(EACH))]
            usual = usual_range(decoded.deep_bands) if decoded.extent else None
            picture = replace(picture, extent=decoded.extent, usual_range=usual, fourth_band=decoded.fourth_band)
        pixels = hashlib.sha256(b"".join(repr(each.size).encode() + each.tobytes() for each in images)).digest()
    except UnidentifiedImageError:
        return Picture(picture.example, fault="not an image" if file else "an empty file")
    except UnusableImageError as error:
        return Picture(picture.example, fault=str(error), has_remedy=True)
    except MemoryError:
        raise OSError(f"Memory ran out while {picture.example.location} was decoded. Make it smaller.") from None
    except InputError:
        raise
    except Exception as error:  # decoders raise nearly every type on a damaged file
        return Picture(picture.example, fault=getattr(error, "strerror", None) or cause_of(error))
    return replace(picture, pixels=pixels)
