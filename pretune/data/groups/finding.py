"""From image files to their sets of near-copies, with as little decoding as the cache allows."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from pydantic import TypeAdapter

from pretune.cache import Cache, open_cache
from pretune.data.dataset import Example, NearCopies
from pretune.data.decoding import Decoded, open_image
from pretune.data.files import is_video
from pretune.data.inspection import DECODING_THREADS
from pretune.data.outliers import usual_range
from pretune.data.pixel_range import PixelRules
from pretune.data.video import decode_video
from pretune.memory import memory_limit

if TYPE_CHECKING:
    from pretune.data.groups.sketch import Sketch

Steps = Callable[[str, int, int], None]
"""Is told what is being done, and to how many of how many."""

_BATCH = 128
_NEAR_COPIES = TypeAdapter(NearCopies)


def digests_of(examples: Sequence[Example], steps: Steps) -> list[str]:
    """A file that cannot be read has an empty one. It is named as broken once the images are opened."""

    def digest(example: Example) -> str:
        try:
            return hashlib.sha256(example.read()).hexdigest()
        except (OSError, ValueError):
            return ""

    digests: list[str] = []
    with ThreadPoolExecutor(DECODING_THREADS) as pool:
        for first in range(0, len(examples), _BATCH):
            digests += pool.map(digest, examples[first : first + _BATCH])
            steps("Reading images", len(digests), len(examples))
    return digests


def near_copies_among(
    examples: Sequence[Example], digests: Sequence[str], known: NearCopies | None, steps: Steps
) -> NearCopies:
    """What a search has found stays `known` while its images do, whatever another machine or release would find."""
    labelled = [(digest, example.label) for digest, example in zip(digests, examples, strict=True)]
    among = hashlib.sha256(json.dumps(labelled).encode()).hexdigest()
    if known and known.among == among:
        return known
    with open_cache("pictures-v1-sketches", "sketches of images, for finding near-copies", must_keep=False) as cache:
        key = f"among {among}".encode()
        with suppress(ValueError):  # the cache lacks it, or its entry is damaged
            return _NEAR_COPIES.validate_json(cache.get(key) or b"")
        sketches = _sketches(examples, digests, cache, steps)
        found = NearCopies(among, *_linked(sketches, labelled, steps))
        if all(sketches):  # else installing a decoder could change it
            cache.add([(key, _NEAR_COPIES.dump_json(found))])
        return found


def _linked(
    sketches: "list[Sketch | None]", files: list[tuple[str, int]], steps: Steps
) -> tuple[list[list[int]], list[int]]:
    """Of a class's equal files only the first is compared, so that they crowd out no others."""
    from pretune.data.groups.near_copies import find_near_copies

    equal = defaultdict[tuple[str, int], list[int]](list)
    for at, sketch in enumerate(sketches):
        if sketch:
            equal[files[at]].append(at)
    if not equal:
        return [], []
    distinct = [sketch for places in equal.values() if (sketch := sketches[places[0]])]
    numbers, alike = find_near_copies(distinct, [label for _, label in equal], partial(steps, "Comparing pairs"))
    sets = defaultdict[int, list[int]](list)
    for number, places in zip(numbers.tolist(), equal.values(), strict=True):
        sets[number] += places
    return [places for places in sets.values() if places[1:]], alike


def _sketches(examples: Sequence[Example], digests: Sequence[str], cache: Cache, steps: Steps) -> "list[Sketch | None]":
    from pretune.data.groups.sketch import Sketch

    sketches: list[Sketch | None] = []
    make = partial(_sketch_of, memory=memory_limit())
    with ThreadPoolExecutor(DECODING_THREADS) as pool:
        for first in range(0, len(examples), _BATCH):
            steps("Looking for near-copies", first, len(examples))
            batch = range(first, min(first + _BATCH, len(examples)))
            found = {at: Sketch.from_bytes(cache.get(digests[at].encode()) or b"") for at in batch}
            lacking = [at for at in batch if not found[at]]
            made = dict(zip(lacking, pool.map(make, (examples[at] for at in lacking)), strict=True))
            cache.add((digests[at].encode(), each.to_bytes()) for at, each in made.items() if each and digests[at])
            sketches += (found | made).values()
    steps("Looking for near-copies", len(examples), len(examples))
    return sketches


def _sketch_of(example: Example, memory: int) -> "Sketch | None":
    """A broken image has none. A video is known by its middle frame, and a deep image by its pattern alone."""
    from pretune.data.groups.sketch import SIDE, Sketch

    try:
        file = example.read()
        if is_video(example.name):
            return Sketch.of(decode_video(file, 1)[0])
        image = open_image(file)
        if image.format in ("JPEG", "MPO"):
            image.draft(None, (2 * SIDE, 2 * SIDE))
        decoded = Decoded.of(image, memory=memory)
        if not decoded.extent:
            return Sketch.of(decoded.seen(PixelRules()))
        sketch = Sketch.of(decoded.seen(PixelRules(usual_range(decoded.deep_bands))))
    except MemoryError:
        raise
    except Exception:  # decoders raise nearly every type on a damaged file
        return None
    return replace(sketch, colours=0 * sketch.colours)
