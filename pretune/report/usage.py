"""What `evaluate` and `explain` print."""

import heapq
from collections.abc import Iterator

from rich.cells import cell_len
from rich.console import RenderableType
from rich.text import Text

from pretune.decision.wording import interval_text
from pretune.formatting import UNTRAINED, all_class_text, marked, percent, score_text
from pretune.inference.assessment import Assessment
from pretune.inference.loaded import Word
from pretune.report.sheets import printable, table

_CONFUSIONS = 10


def assessment_summary(result: Assessment, width: int) -> Iterator[RenderableType]:
    """The confusion matrix stands beside the recalls if it fits the width. If not, its worst cells are listed."""
    classes = result.classes
    columns = (max(number, *column) for number, column in enumerate(zip(*result.confusion, strict=True), 1))
    left = len("999  ") + max(len("Class"), *(cell_len(printable(each.name)) for each in classes))
    room = width - left - len(" *  Images  Recall") - sum(len(str(widest)) + 2 for widest in columns)
    small = room >= 0
    intervals = not small or room >= len("  100.0 to 100.0")
    numbers = [str(number) for number in range(1, len(classes) + 1)]
    rows = [
        [number, marked(each.name, each.trained), str(each.images), percent(each.recall)]
        + [_interval(each.interval)] * intervals
        + [str(count or ".") for count in row if small]
        for number, each, row in zip(numbers, classes, result.confusion, strict=True)
    ]
    headings = [">", "Class", ">Images", ">Recall", *[">95% interval"] * intervals]
    yield table([*headings, *(f">{number}" for number in numbers if small)], rows)
    lines = ["Numbered columns count the images that were taken for each class."] if small else []
    lines += [UNTRAINED] if any(each.trained is False for each in classes) else []
    if not small:
        cells = ((count, true, other) for true, row in enumerate(result.confusion) for other, count in enumerate(row))
        worst = heapq.nlargest(_CONFUSIONS, (cell for cell in cells if cell[0] and cell[1] != cell[2]))
        rows = [[classes[true].name, classes[other].name, str(count)] for count, true, other in worst]
        if rows:
            yield Text("\n", end="")
            yield table(["Class", "Most often taken for", ">Images"], rows)
        lines.append("--json has the whole confusion matrix.")
    lines.append(f"\nAmong all {len(classes)} names: {all_class_text(result.accuracy, result.balanced_accuracy)}")
    grouped = f", which form {result.groups:,} groups" if result.groups < sum(each.images for each in classes) else ""
    lines.append(
        f"95% intervals over these images{grouped}: accuracy {_interval(result.accuracy_interval)}, "
        f"balanced accuracy {_interval(result.balanced_interval)}"
    )
    if result.test.h is not None:
        lines.append(f"Each half among its own names: {score_text(result.test)}")
    if result.fitted_images:
        lines.append(f"The model was fitted on {result.fitted_images:,} of these images, so these scores flatter it.")
    yield Text("\n" + "\n".join([*lines, *result.provenance.remarks()]))


def _interval(ends: tuple[float, float] | None) -> str:
    return interval_text(*ends) if ends else ""


def word_table(vectors: list[list[Word]]) -> RenderableType:
    rows = [
        [str(number), "  ".join(f"{printable(each.word) or '(space)'} ({each.distance:.4f})" for each in words)]
        for number, words in enumerate(vectors, 1)
    ]
    return table([">Vector", "Nearest words, with their distances"], rows)
