"""What `predict` prints. Every form but the table writes each row as soon as it has it."""

import csv
import heapq
import json
import textwrap
from collections.abc import Iterable, Iterator
from typing import TextIO

from rich.console import RenderableType
from rich.text import Text

from pretune.inference.predictions import Prediction, PredictOptions
from pretune.kinds import spell
from pretune.report.cells import UNTRAINED, marked, percent
from pretune.report.tables import spreadsheet_text, table

Rows = Iterable[tuple[str, Prediction]]
"""Each image's path, and its prediction."""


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
