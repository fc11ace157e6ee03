"""Opening images and videos before any is used: which are broken, which are the same, and what range they have.

Videos need PyAV, which is optional. The range of images with more than 8 bits is measured so that neither stuck pixels
nor a few odd images move it.
"""

import hashlib
import io
import os
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError
from pydantic import TypeAdapter

from pretune.cache import open_cache
from pretune.data.dataset import Example
from pretune.data.decoding import Decoded, open_image
from pretune.data.files import is_video
from pretune.data.formats import check_shape
from pretune.data.pixel_range import EACH, Extent, PixelRange, PixelRules
from pretune.errors import InputError, UnusableImageError, cause_of
from pretune.process import memory_limit

# FFmpeg also reads playlists, through which a file could have it open other files or the network.
_ONLY_THIS_FILE = {"format_whitelist": "mov,avi,matroska,mpeg,mpegts", "protocol_whitelist": "none"}

# Cameras and microscopes often keep 10 to 14 bits in 16. On the full scale such an image would be black.
_WHITES = (255, 1023, 4095, 16383, 65535)
_ODD_PIXELS, _ODD_SHARE = 64, 0.02
_FEWEST_IMAGES = 8
# What sensors and maps write for a pixel that is saturated or missing.
_MARKERS, _NO_NUMBER = (65535, -9999, -32768), 1e30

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


def decode_video(file: bytes, frames: int) -> list[Image.Image]:
    """Return the middle frame of each of so many equal stretches, upright. A short video repeats frames."""
    with _open(file) as container:
        listed = sum(packet.size > 0 and not packet.is_discard for packet in container.demux(video=0))
    images, decoded = _pick(file, frames, listed)
    if not decoded:
        raise ValueError("a video without frames")
    # Counting packets is nearly free, but some streams have packets that give no frame.
    return images if decoded == listed else _pick(file, frames, decoded)[0]


def _pick(file: bytes, frames: int, length: int) -> tuple[list[Image.Image], int]:
    wanted = Counter((2 * index + 1) * length // (2 * frames) for index in range(frames))
    images, decoded = [], 0
    with _open(file) as container:
        for frame in container.decode(video=0):
            if decoded in wanted:
                check_shape(frame.width, frame.height)
                images += [frame.to_image().rotate(frame.rotation, expand=True)] * wanted[decoded]
            decoded += 1
    return images, decoded


def _open(file: bytes) -> Any:
    try:
        import av
    except ImportError:
        raise InputError("The data holds videos, which need PyAV. Run 'pip install av', or remove them.") from None
    container = av.open(io.BytesIO(file), "r", metadata_errors="replace", container_options=dict(_ONLY_THIS_FILE))
    if not container.streams.video:
        container.close()
        raise ValueError("it holds no video stream")
    return container


def usual_range(bands: Sequence[NDArray[Any]]) -> PixelRange:
    """Return the lowest and highest value of an image, less stuck pixels, lines, small patches and missing data."""
    ends = [end for band in bands for end in _usual_ends(band)]
    return min(ends), max(ends)


def _usual_ends(band: NDArray[Any]) -> PixelRange:
    is_measured = (np.abs(band) < _NO_NUMBER) & ~np.isin(band, _MARKERS)
    if not is_measured.any():
        return (float(np.nan_to_num(band.flat[0], posinf=0, neginf=0)),) * 2
    if not is_measured.all():
        band = np.where(is_measured, band, np.quantile(band[is_measured], 0.5, method="lower"))
    smooth = _median_of_three_rows(_median_of_three_rows(band).T).ravel()
    odd = min(_ODD_PIXELS, int(_ODD_SHARE * smooth.size))
    low, high = np.partition(smooth, [odd, -1 - odd])[[odd, -1 - odd]].tolist()
    darkest, brightest = _within_reach(band, low, high)
    if band.dtype.kind == "f" or darkest < 0:
        return darkest, brightest
    # White is rounded up from this, so a few pixels just above 4,095 would darken all the others fourfold.
    return darkest, max(high, float(np.quantile(band[band <= brightest], 1 - _ODD_SHARE, method="lower")))


def range_of(usual: Sequence[PixelRange], *, is_real: bool) -> PixelRange:
    """Return one range for the images that have these usual ones."""
    lows, highs = np.sort(usual, axis=0).T
    odd = max(1, int(_ODD_SHARE * len(usual))) if len(usual) >= _FEWEST_IMAGES else 0
    low, high = _within_reach(np.array(usual), lows[odd], highs[-1 - odd])
    black, white = Extent(low, high, is_real).rounded_up(() if is_real else _WHITES)
    return black, white if white > black else black + 1


def _median_of_three_rows(values: NDArray[Any]) -> NDArray[Any]:
    padded = np.pad(values, ((1, 1), (0, 0)), mode="reflect")
    above, below = padded[:-2], padded[2:]
    return np.asarray(values.clip(np.minimum(above, below), np.maximum(above, below)))


def _within_reach(values: NDArray[Any], low: float, high: float) -> PixelRange:
    """Widen a range to the values that lie no farther beyond it than it is wide. The others are outliers."""
    near = values[(values >= low - (high - low)) & (values <= high + (high - low))]
    return (float(near.min()), float(near.max())) if near.size else (low, high)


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


def inspect(
    examples: Sequence[Example], progress: Progress, *, must_keep: bool = True, quick_jpeg: bool = True
) -> list[Picture]:
    """Decode every image whole, since one that is cut short has a sound header. Sound ones are remembered."""
    pictures: list[Picture] = []
    rules = PixelRules(EACH, quick_jpeg=quick_jpeg)
    opening = open_cache("pictures-v4" if quick_jpeg else "pictures-v3", "checks of image files", must_keep=must_keep)
    with opening as cache, ThreadPoolExecutor(DECODING_THREADS) as pool:
        for first in range(0, len(examples), _BATCH):
            progress(first, len(examples))
            read = list(pool.map(_read, examples[first : first + _BATCH]))
            known = [cache.get(picture.digest.encode()) or b"" for picture, _ in read]
            batch = list(pool.map(partial(_look, rules=rules, memory=memory_limit()), read, known))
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


def _look(read: tuple[Picture, bytes], entry: bytes, rules: PixelRules, memory: int) -> Picture:
    picture, file = read
    if picture.fault:
        return picture
    with suppress(ValueError):  # the cache lacks it, or its entry is damaged
        return Picture(picture.example, picture.digest, entry[:_HASH_BYTES], *_FACTS.validate_json(entry[_HASH_BYTES:]))
    try:
        if is_video(picture.example.name):
            images = decode_video(file, _FRAMES_COMPARED)
        else:
            decoded = Decoded.of(open_image(file), rules, memory=memory)
            images = [decoded.seen(rules)]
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
