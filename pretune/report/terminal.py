"""What `data`, `predict` and `compare` print. None of it waits for torch.

Every form of predictions but the table writes each row as soon as it has it.
"""

import csv
import heapq
import json
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from rich.console import RenderableType
from rich.text import Text

from pretune.data.dataset import SPLITS
from pretune.data.labels import spreadsheet_text
from pretune.data.selection import DataCheck
from pretune.formatting import SCORE_HEADINGS, SCORE_NAMES, UNTRAINED, marked, percent
from pretune.inference.predictions import Prediction, PredictOptions
from pretune.inference.sorting import DOUBTFUL, UNKNOWN, Sorter
from pretune.kinds import spell
from pretune.report.sheets import printable, table

if TYPE_CHECKING:
    from pretune.comparing.driver import HeadToHead, Side
    from pretune.decision.comparison import Comparison


Rows = Iterable[tuple[str, Prediction]]
"""Each image's path, and its prediction."""


def overview_document(check: DataCheck) -> dict[str, Any]:
    """The document of `pretune data` has these fields.

    - `base` and `new` list the class names.
    - `train`, `val` and `test` list the drawn images of all the classes, in the order in which they were drawn.
    - `root` is the folder that those paths start from.
    - `template` is the data's own template.
    - `published_split` says whether this is a benchmark's published split.
    - `unlabelled` is the number of images that are left out for want of a label.
    - `problems` has a sentence for each error and warning.
    - `notes` says how the data was read, where that took a guess or left out masks.
    """
    selection = check.selection
    return {
        "base": selection.classes.base,
        "new": selection.classes.new,
        "root": _root(check),
        **{split: [picture.example.name for picture in getattr(selection, split)] for split in SPLITS},
        "template": selection.dataset.template,
        "published_split": selection.published,
        "unlabelled": selection.dataset.unlabelled,
        "problems": [*check.errors, *check.warnings],
        "notes": check.notes,
    }


def overview(check: DataCheck) -> Iterator[RenderableType]:
    selection, classes, dataset = check.selection, check.selection.classes, check.selection.dataset
    used = {split: selection.counts(split) for split in SPLITS}
    listed = {split: Counter(example.label for example in getattr(dataset, split)) for split in SPLITS}

    def cell(used: int, listed: int) -> str:
        return f"{used:,} of {listed:,}" if used < listed else f"{used:,}"

    rows = [
        [
            name if name == classes.own[place] else f"{name} ({classes.own[place]})",
            "base" if place < classes.base_count else "new",
            *(cell(used[split][place], listed[split][label]) for split in SPLITS),
        ]
        for place, (name, label) in enumerate(zip(classes.names, classes.labels, strict=True))
    ]
    grid = table(["Class", "Half", ">Train", ">Val", ">Test"], rows)
    grid.add_section()
    grid.add_row(f"{len(rows):,} classes", "", *(cell(used[each].total(), listed[each].total()) for each in SPLITS))
    yield grid

    lines = [f"Template: {dataset.template}", f"This is {'' if selection.published else 'not '}a published split."]
    if dataset.unlabelled:
        lines.append(f"Unlabelled images, which are left out: {dataset.unlabelled:,}.")
    if dataset.pooled:
        lines.append("The training images are cross-validated, so none is set aside for validation.")
    if dataset.cut and dataset.train:
        lines.append(f"The data has no {' or '.join(dataset.cut)} split, so pretune cut that from the training images.")
    if any(used[split].total() < listed[split].total() for split in SPLITS) and not dataset.val_from_train:
        lines.append("Only the drawn images were checked. --set shots=all --set val_shots=all checks the others too.")
    problems = [*(f"Error: {text}" for text in check.errors), *(f"Warning: {text}" for text in check.warnings)]
    yield Text("\n" + "\n".join([*lines, *(f"Note: {text}" for text in check.notes), *(problems or ["No problems."])]))


def _root(check: DataCheck) -> str | None:
    dataset = check.selection.dataset
    source = next((example.source for split in SPLITS for example in getattr(dataset, split)), b"")
    return None if isinstance(source, bytes) else str(source)


def prediction_table(rows: Rows, top: int, untrained: list[str]) -> Iterator[RenderableType]:
    lacking, lines, has_unknown = set(untrained), list[list[str]](), False
    for image, prediction in rows:
        line = [image]
        for name, probability in heapq.nlargest(top, prediction.probabilities.items(), key=lambda item: item[1]):
            line += [marked(name, name not in lacking), percent(100 * probability)]
        lines.append([*line, "unknown" if prediction.unknown else ""])
        has_unknown |= bool(prediction.unknown)
    ranks = ["Label", "Runner-up", *["Then"] * (top - 2)][:top]
    headings = ["Image", *(heading for rank in ranks for heading in (rank, ">%")), *([""] if has_unknown else [])]
    yield table(headings, (line[: len(headings)] for line in lines))
    notes = [UNTRAINED] if untrained else []
    if has_unknown:
        notes.append("An unknown image is like none of the classes. Its label is only the nearest of them.")
    if notes:
        yield Text("\n" + "\n".join(notes))


def sorting_summary(sorter: Sorter, folder: str) -> Iterator[RenderableType]:
    counts = sorted(sorter.placed.items(), key=lambda item: (item[0] in (DOUBTFUL, UNKNOWN), item[0]))
    if counts:
        yield table(["Folder", ">Images"], ([str(Path(folder, place)), f"{count:,}"] for place, count in counts))
    if sorter.already_there:
        left = f"Images that {folder} already had, and that stay where they are: {sorter.already_there:,}."
        yield _lines([f"{left} To sort them anew, give another folder."])


def write_csv(rows: Rows, options: PredictOptions, file: TextIO, *, is_calibrated: bool) -> None:
    """Without calibration or a `top`, the columns after the probabilities would say nothing more."""
    names, top = options.names, options.top
    of_ranks = (f"{column}_{rank}" for rank in range(1, min(top or 0, len(names)) + 1) for column in ("label", "p"))
    last = ["confidence", "unknown"] if is_calibrated or top else []
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(["image", "label", "trained", *(of_ranks if top else (f"p({name})" for name in names)), *last])
    for image, prediction in rows:
        cells = [spreadsheet_text(image), spreadsheet_text(prediction.label), _flag(prediction.trained)]
        for name, probability in prediction.probabilities.items():
            cells += [spreadsheet_text(name), f"{probability:.6f}"] if top else [f"{probability:.6f}"]
        if last:
            cells += [f"{prediction.confidence:.6f}", _flag(prediction.unknown)]
        writer.writerow(cells)
        file.flush()


def write_json_lines(rows: Rows, file: TextIO) -> None:
    for image, prediction in rows:
        print(json.dumps({"image": image, **vars(prediction)}), file=file, flush=True)


def write_json(rows: Rows, file: TextIO) -> None:
    """The list is left open if the rows end in an error, so that no program takes it for whole."""
    before = "[\n"
    for image, prediction in rows:
        file.write(before + textwrap.indent(json.dumps({"image": image, **vars(prediction)}, indent=2), "  "))
        before = ",\n"
    file.write("\n]\n")


def _flag(value: bool | None) -> str:
    return "" if value is None else spell(value)


def comparison_summary(result: "HeadToHead", first: str, second: str) -> Iterator[RenderableType]:
    """The sides go by the names that were typed."""
    yield _lines([_introduction("A", first, result.a), _introduction("B", second, result.b), ""])
    metric = SCORE_HEADINGS[result.metric]
    rows = [_row(SCORE_HEADINGS[name], each) for name, each in result.scores.items()]
    rows += [_row(f"{metric} on {name}", each) for name, each in result.datasets.items()]
    yield table(["Test score", ">A", ">B", ">A - B", ">95% interval"], rows)
    yield _lines(["", *_findings(result), *result.remarks])


def _introduction(letter: str, typed: str, side: "Side") -> str:
    return f"{letter}: {typed} ({side.name})" if side.name else f"{letter}: {typed}"


def _findings(result: "HeadToHead") -> Iterator[str]:
    decisive, seeds = result.scores[result.metric], len(result.a.seeds)
    metric = SCORE_NAMES[result.metric]
    if decisive.within_noise:
        yield f"The difference in {metric} is within noise."
    else:
        leader = "A" if decisive.difference > 0 else "B"
        yield (
            f"{leader} is better in {metric}." if seeds > 1 else f"{leader}'s prompt is ahead in {metric}, on one seed."
        )
    if seeds > 1:
        yield (
            f"The intervals cover {seeds} seeds of each and {result.images:,} common test images. They compare these "
            "two configurations, and searching again could choose others."
        )
    else:
        yield (
            f"The intervals cover the {result.images:,} common test images alone. They compare these two prompts, "
            "and other seeds could give another result."
        )


def _row(name: str, each: "Comparison") -> list[str]:
    return [name, percent(each.a), percent(each.b), f"{each.difference:+.1f}", f"{each.low:+.1f} to {each.high:+.1f}"]


def _lines(lines: list[str]) -> Text:
    return Text("\n".join(map(printable, lines)))
