"""The best prompt against zero-shot: class by class, and the test images that it mends and breaks."""

from collections import Counter
from dataclasses import dataclass
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from pretune.data.dataset import Reading
from pretune.data.listing import Listing
from pretune.decision.comparison import Paired
from pretune.decision.search import Search
from pretune.decision.verdict import paired
from pretune.errors import InputError
from pretune.observer import Observer
from pretune.report.page.blocks import Block, Gallery, Mark, Paragraph, Section, Strips, Table
from pretune.report.page.originals import examples_in, left_out, tile_of
from pretune.report.runs import baselines, merit
from pretune.report.sheets import Cell, Sheet, signed
from pretune.store.run import label, subject

_TITLE = "Gains by class"
_CLASSES = 24

_GALLERIES_TITLE = "Mended and broken"
_TILES = 16


@dataclass(frozen=True)
class AgainstZeroShot:
    """The best prompt and the best zero-shot by name, with their answers on each data set."""

    prompt: str
    zero_shot: str
    answers: dict[str, Paired]


def against_zero_shot(search: Search) -> AgainstZeroShot | str:
    """Set the best prompt against its backbone's best zero-shot template on validation, or say why that cannot be."""
    if not (winner := search.winner):
        return search.why_no_winner()
    backbone = winner.params.get("backbone")
    zero_shot = [run for run in baselines(search, zero_shot=True) if run.params.get("backbone") == backbone]
    if not (rival := max(zero_shot, key=lambda run: merit(run, search.settings), default=None)):
        return "Zero-shot has not run yet, so finish the search."
    if not (answers := paired([(winner, rival)], search.folder, search.listings)):
        return "This folder holds no predictions for test images."
    return AgainstZeroShot(label(winner), subject(rival), answers)


def gains_section(pair: AgainstZeroShot | str) -> Section:
    if isinstance(pair, str):
        return Section.absent(_TITLE, pair)
    several = len(pair.answers) > 1
    headings = ["Class", "Gain", "Zero-shot", "Prompt", "Images", "Half"]
    introduction = (
        f"Test accuracy of {pair.prompt} on each class, against {pair.zero_shot}, its backbone's best zero-shot on "
        "validation. This is one run, and a class with few images moves many points with each."
    )
    if any(each.listing.base_count < len(each.listing.classes) for each in pair.answers.values()):
        introduction += " An image competes among the names of its own half."
    blocks: list[Block] = [Paragraph(introduction, "quiet")]
    whole: list[list[Cell]] = []
    for name, answers in pair.answers.items():
        classes, half = _classes(answers), _CLASSES // (4 if several else 2)
        whole += [[name, *row] if several else row for _, row in classes]
        caption = ""
        if len(classes) > 2 * half:
            caption = f"The first {half} and the last {half} of {len(classes):,} classes, by gain."
            classes = [*classes[:half], *classes[-half:]]
        bars = [[Mark("bar", min(gain, 0), max(gain, 0), "good" if gain > 0 else "bad")] for gain, _ in classes]
        if several:
            blocks.append(Paragraph(name, "heading"))
        blocks.append(Table(Sheet(headings, [row for _, row in classes]), caption, Strips.around_zero(bars)))
    return Section(_TITLE, blocks, {"class-gains": Sheet(["Data", *headings] if several else headings, whole)})


def _classes(answers: Paired) -> list[tuple[float, list[Cell]]]:
    """Return the gain and the row of each class that has test images, the largest gain first."""
    listing, labels = answers.listing, np.array(answers.listing.labels)
    sizes = np.bincount(labels)
    ours, theirs = (np.bincount(labels, given == labels) for given in (answers.a[0].predicted, answers.b[0].predicted))
    classes: list[tuple[float, list[Cell]]] = []
    for at in np.flatnonzero(sizes):
        before, after = (float(100 * right[at] / sizes[at]) for right in (theirs, ours))
        half = "base" if at < listing.base_count else "new"
        classes.append(
            (after - before, [listing.classes[at], signed(after - before), before, after, int(sizes[at]), half])
        )
    return sorted(classes, key=lambda each: -each[0])


def thumbnails_section(
    pair: AgainstZeroShot | str, sources: dict[str, str], reading: Reading, observer: Observer
) -> Section:
    if isinstance(pair, str):
        return Section.absent(_GALLERIES_TITLE, pair)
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
    return Section(_GALLERIES_TITLE, blocks)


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
