"""The images on which a classifier and the labels disagree. Either may be the one that is wrong."""

from collections.abc import Iterable
from itertools import islice

from pretune.data.dataset import Example
from pretune.data.reading import Reading
from pretune.decision.quality import Review
from pretune.errors import InputError
from pretune.observer import Observer
from pretune.report.page.blocks import Block, Gallery, Paragraph, Section, Tile
from pretune.report.page.tiles import examples_in, left_out, tile_of
from pretune.report.sheets import Cell, Number, Sheet

_PAIRS, _TILES_A_PAIR, _SUSPECT_TILES = 3, 8, 24


def mistake_sections(review: Review, name: str, source: str, reading: Reading, observer: Observer) -> list[Section]:
    suspects, sheet = review.suspects, _suspect_sheet(review)
    if not suspects:
        nothing = Paragraph("Every image was given its own label.", "quiet")
        return [
            Section("Worst mistakes", [nothing]),
            Section("Suspected labels", [nothing], {"suspected-labels": sheet}),
        ]
    try:
        examples = examples_in(source, reading, observer)
        if not any(review.images[at] in examples for at in suspects):
            raise InputError(f"{source} lacks the search's images, such as {review.images[suspects[0]]}")
        worst = _worst_pairs(review, examples)
        doubted: list[Block] = [Gallery("", "likelier", _tiles(review, suspects, examples, _SUSPECT_TILES))]
    except (InputError, OSError) as error:
        worst = doubted = [left_out(name, error, observer)]
    advice = Paragraph(
        f"Images with a likelier label than their own: {len(suspects):,} of {len(review.images):,}. They stand from "
        "the most suspect down, so wrong labels gather at the top and merely hard images further on. Mend the wrong "
        "ones, and run the same search again."
    )
    return [
        Section("Worst mistakes", worst),
        Section("Suspected labels", [advice, *doubted], {"suspected-labels": sheet}),
    ]


def _worst_pairs(review: Review, examples: dict[str, Example]) -> list[Block]:
    names, labels, predicted = review.listing.classes, review.labels, review.predicted
    commonest = (found for found in review.confusions().most_common() if found[0][0] != found[0][1])
    blocks: list[Block] = [Paragraph("The commonest confusions, each with its clearest cases.", "quiet")]
    for (true, taken), count in islice(commonest, _PAIRS):
        places = (at for at in review.suspects if (labels[at], predicted[at]) == (true, taken))
        title = f"{names[true]} taken for {names[taken]}: {count:,} of {(labels == true).sum():,} images"
        blocks.append(Gallery(title, "taken for", _tiles(review, places, examples, _TILES_A_PAIR)))
    return blocks


def _tiles(review: Review, places: Iterable[int], examples: dict[str, Example], count: int) -> list[Tile]:
    names, images, labels = review.listing.classes, review.images, review.labels

    def tile(at: int) -> Tile | None:
        answer = f"{names[review.predicted[at]]}, {review.confidence[at]:.0%}"
        return tile_of(examples[images[at]], review.listing.pixels, names[labels[at]], answer)

    return [*islice(filter(None, (tile(at) for at in places if images[at] in examples)), count)]


def _suspect_sheet(review: Review) -> Sheet:
    names, images, labels = review.listing.classes, review.images, review.labels
    rows: list[list[Cell]] = [
        [
            images[at],
            names[labels[at]],
            names[review.predicted[at]],
            *(Number(round(float(each[at]), 6), f"{each[at]:.3f}") for each in (review.of_label, review.confidence)),
        ]
        for at in review.suspects
    ]
    return Sheet(["Image", "Label", "Likelier label", "Probability of label", "Probability of likelier label"], rows)
