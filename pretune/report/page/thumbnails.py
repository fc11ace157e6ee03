"""Test images that the best prompt mends and breaks. This alone needs the data."""

import io
from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pretune.data.dataset import SPLITS, Example
from pretune.data.decoding import decode
from pretune.data.files import is_video
from pretune.data.sources import is_path, load_dataset
from pretune.data.video import decode_video
from pretune.errors import InputError, cause_of
from pretune.report.page.blocks import Block, Gallery, Paragraph, Section, Tile
from pretune.report.page.gains import Answers, PairedAnswers
from pretune.runs.observer import Observer
from pretune.runs.records import Listing

_TITLE = "Mended and broken"
_TILES = 16
_SIDE = 160
# JPEG would smear an image as small as a digit.
_TINY = 32


def thumbnails_section(pair: PairedAnswers | str, sources: dict[str, str], observer: Observer) -> Section:
    if isinstance(pair, str):
        return Section.absent(_TITLE, pair)
    several = len(pair.answers) > 1
    blocks: list[Block] = []
    for name, answers in pair.answers.items():
        if several:
            blocks.append(Paragraph(name, "heading"))
        try:
            blocks += _galleries(answers, sources[name], _TILES // 2 if several else _TILES, observer)
        except (InputError, OSError) as error:
            why = f"The images of {name} are left out: {cause_of(error)}. If they have moved, give them with --data."
            observer.note(why)
            blocks.append(Paragraph(why, "quiet"))
    if any(isinstance(block, Gallery) and block.tiles for block in blocks):
        caption = (
            f"Test images on which only one of {pair.prompt} and {pair.zero_shot} is right, taken from each class in "
            "turn. Under each are its class and the wrong answer."
        )
        blocks.insert(0, Paragraph(caption, "quiet"))
    return Section(_TITLE, blocks)


def _galleries(answers: Answers, source: str, count: int, observer: Observer) -> list[Gallery]:
    if is_path(source) and not Path(source).exists():
        raise InputError(f"there is nothing at {source}")
    observer.stage(f"Reading {source}")
    dataset, listing = load_dataset(source), answers.listing
    # From every split, since files that were added since the search move the cut between them.
    examples = {example.name: example for split in SPLITS for example in getattr(dataset, split)}
    labels, galleries = np.array(listing.labels), []
    for title, loser, right, wrong in (
        ("Mended", "zero-shot", answers.prompt, answers.zero_shot),
        ("Broken", "prompt", answers.zero_shot, answers.prompt),
    ):
        places = _by_turns(np.flatnonzero((right == labels) & (wrong != labels)), listing)
        found = [at for at in places if listing.images[at] in examples]
        if places and not found:
            raise InputError(f"{source} lacks the search's test images, such as {listing.images[places[0]]}")
        made = (_tile(examples[listing.images[at]], listing, labels[at], wrong[at]) for at in found)
        tiles = [*islice(filter(None, made), count)]
        if found and not tiles:
            raise InputError(f"the test images cannot be read, such as {examples[listing.images[found[0]]].location}")
        galleries.append(Gallery(f"{title}: {len(places):,} of {len(labels):,} images", loser, tiles))
    return galleries


def _by_turns(places: NDArray[np.intp], listing: Listing) -> list[int]:
    """Put each class's first image before any class's second, and the classes that changed most in front."""
    seen, turns = Counter[int](), dict[int, int]()
    for at in places.tolist():
        turns[at] = seen[listing.labels[at]]
        seen[listing.labels[at]] += 1
    return sorted(turns, key=lambda at: (turns[at], -seen[listing.labels[at]]))


def _tile(example: Example, listing: Listing, truth: int, mistake: int) -> Tile | None:
    try:
        content = example.read()
        image = decode_video(content, 1)[0] if is_video(example.name) else decode(content, listing.pixel_range)
    except InputError:
        raise
    except Exception:  # decoders raise nearly every type on a damaged file
        return None
    image.thumbnail((_SIDE, _SIDE))
    image.info.clear()  # a photo's comment and colour profile would go into the page
    tiny = max(image.size) <= _TINY
    image.save(file := io.BytesIO(), "PNG" if tiny else "JPEG", quality=82)
    names = listing.classes
    return Tile(file.getvalue(), "png" if tiny else "jpeg", example.name, names[truth], names[mistake])
