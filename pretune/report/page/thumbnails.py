"""Test images that the best prompt mends and breaks."""

from collections import Counter
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from pretune.data.listing import Listing
from pretune.data.reading import Reading
from pretune.decision.comparison import Paired
from pretune.errors import InputError
from pretune.observer import Observer
from pretune.report.page.blocks import Block, Gallery, Paragraph, Section
from pretune.report.page.gains import AgainstZeroShot
from pretune.report.page.tiles import examples_in, left_out, tile_of

_TITLE = "Mended and broken"
_TILES = 16


def thumbnails_section(
    pair: AgainstZeroShot | str, sources: dict[str, str], reading: Reading, observer: Observer
) -> Section:
    if isinstance(pair, str):
        return Section.absent(_TITLE, pair)
    several = len(pair.answers) > 1
    blocks: list[Block] = []
    for name, answers in pair.answers.items():
        if several:
            blocks.append(Paragraph(name, "heading"))
        try:
            blocks += _galleries(answers, sources[name], reading, _TILES // 2 if several else _TILES, observer)
        except (InputError, OSError) as error:
            blocks.append(left_out(name, error, observer))
    if any(isinstance(block, Gallery) and block.tiles for block in blocks):
        caption = (
            f"Test images on which only one of {pair.prompt} and {pair.zero_shot} is right, taken from each class in "
            "turn. Under each are its class and the wrong answer."
        )
        blocks.insert(0, Paragraph(caption, "quiet"))
    return Section(_TITLE, blocks)


def _galleries(answers: Paired, source: str, reading: Reading, count: int, observer: Observer) -> list[Gallery]:
    examples, listing = examples_in(source, reading, observer), answers.listing
    names = listing.classes
    labels, galleries = np.array(listing.labels), []
    for title, loser, right, wrong in (
        ("Mended", "zero-shot", answers.a[0].predicted, answers.b[0].predicted),
        ("Broken", "prompt", answers.b[0].predicted, answers.a[0].predicted),
    ):
        places = _by_turns(np.flatnonzero((right == labels) & (wrong != labels)), listing)
        found = [at for at in places if listing.images[at] in examples]
        if places and not found:
            raise InputError(f"{source} lacks the search's test images, such as {listing.images[places[0]]}")
        made = (
            tile_of(examples[listing.images[at]], listing.pixels, names[labels[at]], names[wrong[at]]) for at in found
        )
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
