"""A classifier's sections: what it confuses, how far its confidence holds, and where it and the labels disagree."""

from collections import Counter
from collections.abc import Iterable
from itertools import islice

import numpy as np
from matplotlib.axes import Axes

from pretune.data.dataset import Example, Reading
from pretune.decision.quality import Review, calibration_error, recalls, reliability
from pretune.decision.search import Search
from pretune.decision.wording import interval_text
from pretune.errors import InputError
from pretune.observer import Observer
from pretune.report.page.blocks import (
    ACCENT,
    MUTED,
    Block,
    Chart,
    Gallery,
    Mark,
    Matrix,
    Paragraph,
    Section,
    Strips,
    Table,
    Tile,
    draw,
)
from pretune.report.page.originals import examples_in, left_out, tile_of
from pretune.report.sheets import Cell, Number, Sheet
from pretune.results import CurvePoint
from pretune.store.run import ranked, subject

_MOST_CLASSES = 24
# In points of balanced accuracy, from doubling the images.
_CLEAR_GAIN = 1.0

_PAIRS, _TILES_A_PAIR, _SUSPECT_TILES = 3, 8, 48


def confusion_section(review: Review) -> Section:
    names, pairs = review.listing.classes, review.confusions()
    involved = Counter[int]()
    for (true, taken), count in pairs.items():
        involved.update({true: count, taken: count} if true != taken else {})
    shown = sorted(sorted(range(len(names)), key=lambda label: -involved[label])[:_MOST_CLASSES])
    caption = (
        f"All {len(review.images):,} images, each classified by a model that never saw it. "
        "A row is a class, and a column is what its images were taken for."
    )
    if len(shown) < len(names):
        caption += f" These are the {len(shown)} most confused of the {len(names):,} classes."
    counts = [[pairs[true, taken] for taken in shown] for true in shown]
    matrix = Matrix(
        [names[label] for label in shown],
        counts,
        np.bincount(review.labels, minlength=len(names))[shown].tolist(),
        caption,
    )
    rows: list[list[Cell]] = [[names[true], names[taken], count] for (true, taken), count in sorted(pairs.items())]
    return Section("Confusion matrix", [matrix], {"confusions": Sheet(["Class", "Taken for", "Images"], rows)})


def classes_section(review: Review) -> Section:
    names, labels, predicted = review.listing.classes, review.labels, review.predicted
    found = recalls(predicted, labels, review.groups)
    given, hits = (
        np.bincount(each, minlength=len(names)).tolist() for each in (predicted, labels[labels == predicted])
    )
    shown: list[list[Cell]] = []
    exported: list[list[Cell]] = []
    marks: list[list[Mark]] = []
    for label in sorted(range(len(names)), key=lambda label: found[label].balanced if label in found else 0):
        precision = 100 * hits[label] / given[label] if given[label] else None
        if not (recall := found.get(label)):
            shown.append([names[label], None, None, precision, 0, 0])
            exported.append([names[label], None, precision, 0, 0, None, None])
            marks.append([])
            continue
        counts = [precision, recall.images, recall.groups]
        shown.append([names[label], recall.balanced, interval_text(recall.low, recall.high), *counts])
        exported.append([names[label], recall.balanced, *counts, recall.low, recall.high])
        dot = Mark("dot", recall.balanced, recall.balanced, "accent")
        marks.append([Mark("line", recall.low, recall.high, "accent"), dot])
    caption = (
        "From the lowest recall up. Recall is the share of a class's images that were found, and its interval counts "
        "groups of images. Precision is the share of the images given its name that belong to it."
    )
    table = Table(
        Sheet(["Class", "Recall", "95% interval", "Precision", "Images", "Groups"], shown),
        caption,
        Strips(marks, 0, 100),
    )
    sheet = Sheet(["Class", "Recall", "Precision", "Images", "Groups", "Recall low", "Recall high"], exported)
    return Section("Each class", [table], {"classes": sheet})


def reliability_section(review: Review) -> Section:
    confidence, is_right = review.confidence, review.predicted == review.labels
    bins = reliability(confidence, is_right)
    xs, ys = [100 * each.confidence for each in bins], [100 * each.accuracy for each in bins]

    def paint(axes: Axes) -> None:
        axes.plot([0, 100], [0, 100], "--", color=MUTED, label="perfect calibration")
        axes.plot(xs, ys, color=ACCENT, linewidth=1, label="held-out answers")
        axes.scatter(xs, ys, [8 + 300 * each.images / len(is_right) for each in bins], ACCENT, clip_on=False)
        axes.set(xlim=(0, 102), ylim=(0, 102))

    caption = (
        f"Confidence and accuracy differ by {100 * calibration_error(confidence, is_right):.1f} points on average. "
        "A larger dot has more images, and a small one may lie far off by chance."
    )
    chart = Chart(draw(paint, "Confidence (%)", "Answers that were right (%)"), "The reliability curve", caption)
    rows: list[list[Cell]] = [[x, y, each.images] for x, y, each in zip(xs, ys, bins, strict=True)]
    return Section("Reliability", [chart], {"reliability": Sheet(["Confidence", "Accuracy", "Images"], rows)}, "half")


def learning_section(search: Search, dataset: str) -> Section:
    title = "Would more images help?"
    runs = [*filter(None, [search.answered_by]), *ranked(search.runs)]
    curves = ((run, run.datasets.get(dataset, run.result).learning_curve) for run in runs if run.result)
    run, curve = next((found for found in curves if len(found[1]) > 1), (None, []))
    if not run:
        why = "It takes a few images a class, and a trial of a method without epochs, to draw this curve."
        return Section.absent(title, why, "half")
    sizes = [point.images for point in curve]

    def paint(axes: Axes) -> None:
        axes.plot(sizes, [point.balanced for point in curve], "o-", color=ACCENT)
        axes.set_xscale("log")
        axes.set_xticks(sizes, [f"{size:,}" for size in sizes])
        axes.minorticks_off()

    svg = draw(paint, "Images fitted on", "Balanced accuracy (%)")
    chart = Chart(svg, "Accuracy against the number of images", f"The curve is that of {subject(run)}.")
    rows: list[list[Cell]] = [[Number(point.images, f"{point.images:,}"), point.balanced] for point in curve]
    sheet = Sheet(["Images", "Balanced accuracy"], rows)
    blocks: list[Block] = [chart, Paragraph(outlook(curve))]
    return Section(title, blocks, {"learning-curve": sheet}, "half", runs="Cross-validation alone.")


def outlook(curve: list[CurvePoint]) -> str:
    """Go by the slope of the last three points, since that of two is mostly noise."""
    last = curve[-3:]
    slope = np.polyfit(np.log2([point.images for point in last]), [point.balanced for point in last], 1)[0]
    if curve[-1].balanced >= 100 - _CLEAR_GAIN:
        return "Hardly: there are almost no mistakes left."
    if slope >= _CLEAR_GAIN:
        return f"Probably. Of late, each doubling of the images gained {slope:.1f} points. The next will gain less."
    return "Probably not much: the curve has flattened. Mending the labels, or a larger backbone, may do more."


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
        tiles = _tiles(review, suspects, examples, _SUSPECT_TILES)
        doubted: list[Block] = [Gallery("", "likelier", tiles, names_files=True)]
        if len(tiles) < len(suspects):
            rest = f"These are {len(tiles)} of the {len(suspects):,}. suspected-labels.csv lists them all."
            doubted.append(Paragraph(rest, "quiet"))
    except (InputError, OSError) as error:
        worst = doubted = [left_out(name, error, observer)]
    advice = Paragraph(
        f"Images with a likelier label than their own: {len(suspects):,} of {len(review.images):,}. They stand from "
        "the most suspect down, so wrong labels gather at the top. Many images are merely hard, so mend only the "
        "labels that you can see are wrong, and run the search again."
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
