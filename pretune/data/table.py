"""A CSV or TSV file of path, label and optionally split, as people and spreadsheets write it."""

import csv
import io
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from pretune.data.classes import tidy
from pretune.data.cut import SPLIT_NAMES, split_listing
from pretune.data.dataset import Dataset
from pretune.data.files import ENDINGS, image_root, is_image, written_path
from pretune.errors import InputError, bullets, cause_of

_DELIMITERS = ",\t;|"
_ROWS_ABOVE_HEADER = 100
# In lower case and without punctuation. Where a table has a column's first name, its other names mean nothing.
_COLUMNS = {
    "path": ("path", "image", "file", "filename", "filepath", "imagepath", "imagefile", "imagename", "img"),
    "label": ("label", "class", "classname", "category", "labels"),
    "split": ("split", "set", "subset"),
}
_SHAPE = "A table has a header such as 'path,label,split', and then rows such as 'cats/1.jpg,cat,train'."

_Cells = tuple[int, list[str]]


@dataclass(frozen=True)
class _Layout:
    """How to read a table: its delimiter, where its rows begin, and which column holds what."""

    delimiter: str
    first_line: int
    width: int
    columns: dict[str, int]
    header: list[str]


@dataclass(frozen=True, slots=True)
class _Row:
    """What a table says of one image, with the line to name in a message."""

    line: int
    label: str
    split: str


def read_table(path: Path) -> Dataset:
    text = _read_text(path)
    problems: list[str] = []
    try:
        rows = _read_rows(text, _find_layout(text, path), problems)
    except csv.Error as error:
        raise InputError(f"{path} cannot be read: {error}. Close each quote, and double those in a cell.") from error
    root = image_root(path, list(rows))
    problems += [
        f"line {row.line}: '{image}' is not an image file. Give its path with its ending, or remove the row."
        for image, row in rows.items()
        if not is_image(image) and not os.path.isfile(root / image)  # noqa: PTH113
    ]
    if any(row.split for row in rows.values()):
        problems += [
            f"line {row.line}: the split is empty. Fill it in on every row, or on none."
            for row in rows.values()
            if not row.split
        ]
    if not problems and len({row.label for row in rows.values()}) < 2:
        problems.append(f"it has fewer than two classes. {_SHAPE}")
    if problems:
        raise InputError(f"{path} cannot be used:{bullets(problems, 20)}")
    listing: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for image, row in rows.items():
        listing[row.split or "train"][row.label].append(image)
    return split_listing(listing, root, [])


def _read_text(path: Path) -> str:
    try:
        content = path.read_bytes()
        return content.decode(json.detect_encoding(content))
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check its permissions.") from error
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 text ({cause_of(error)}). Save it as 'CSV UTF-8'.") from error


def _cells(text: str, delimiter: str) -> Iterator[_Cells]:
    """Yield the rows that are not blank, each with the line that it starts on."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(f"line {line}: {error}") from error


def _find_layout(text: str, path: Path) -> _Layout:
    """Find the delimiter and the header together: a title above the header would mislead a guess at either."""
    tops: dict[str, list[_Cells]] = {delimiter: [] for delimiter in _DELIMITERS}
    for delimiter, top in tops.items():
        with suppress(csv.Error):
            top.extend(islice(_cells(text, delimiter), _ROWS_ABOVE_HEADER))
        for line, cells in top:
            if columns := _header_columns(cells, f"{path}, line {line}"):
                below = [row for start, row in top if start > line and row != cells]
                return _Layout(delimiter, line + 1, len(cells), _split_column(below, columns) | columns, cells)
    for delimiter, top in tops.items():
        # With no header, the columns count by position. A header that is not understood must not pass for a title.
        for line, cells in islice((row for row in top if len(row[1]) > 1), 1):
            if is_image(cells[0]) and len(cells) <= len(_COLUMNS):
                return _Layout(delimiter, line, len(cells), dict(zip(_COLUMNS, range(len(cells)), strict=False)), [])
    raise InputError(f"{path} has no header with a 'path' and a 'label' column. Rename or add them. {_SHAPE}")


def _header_columns(cells: list[str], where: str) -> dict[str, int]:
    keys = [re.sub(r"[\W_]", "", cell.lower()) for cell in cells]
    found = {
        column: [index for index, key in enumerate(keys) if key == column or (column not in keys and key in names)]
        for column, names in _COLUMNS.items()
    }
    if not found["path"] or not found["label"]:
        return {}
    for column, indices in found.items():
        if len(indices) > 1:
            rivals = " and ".join(f"'{cells[index]}'" for index in indices)
            raise InputError(f"{where}: {rivals} could each be the {column}. Name only the right one '{column}'.")
    return {column: indices[0] for column, indices in found.items() if indices}


def _split_column(rows: list[list[str]], known: dict[str, int]) -> dict[str, int]:
    """Under any heading, a column that says only train, val and test is the split. Ignoring it would mix them."""
    for index in sorted(set(range(max(map(len, rows), default=0))) - set(known.values())):
        values = {row[index].lower() for row in rows if index < len(row) and row[index]}
        if values and values <= SPLIT_NAMES.keys():
            return {"split": index}
    return {}


def _read_rows(text: str, layout: _Layout, problems: list[str]) -> dict[str, _Row]:
    """Return the rows by their paths."""
    rows: dict[str, _Row] = {}
    for line, cells in _cells(text, layout.delimiter):
        if line < layout.first_line or cells == layout.header:
            continue
        given = {column: cells[index] for column, index in layout.columns.items() if index < len(cells)}
        if problem := _row_problem(given, cells, layout):
            problems.append(f"line {line}: {problem}")
            continue
        image = written_path(given["path"])
        row = _Row(line, tidy(given["label"]), SPLIT_NAMES.get(given.get("split", "").lower(), ""))
        first = rows.setdefault(image, row)
        if (first.label, first.split) != (row.label, row.split):
            differing = "label" if first.label != row.label else "split"
            problems.append(f"line {line}: {image} is on line {first.line} too, with another {differing}. Keep one.")
    return rows


def _row_problem(given: dict[str, str], cells: list[str], layout: _Layout) -> str | None:
    if len(cells) > layout.width:
        model = f"the header on line {layout.first_line - 1}" if layout.header else "the first row"
        return f"it has more cells than {model}. Put quotes around text that holds the delimiter."
    for rest in (cell.partition("\n")[2] or cell.partition("\r")[2] for cell in cells):
        if rest and any(ending in rest.lower() for ending in ENDINGS):
            return "a quote here is not closed, and swallows the rows below. Close it, or remove it."
    for column in ("path", "label"):
        if not given.get(column):
            return f"the {column} is empty. Fill it in, or remove the row."
        if "\n" in given[column] or "\r" in given[column]:
            return f"the {column} runs over several lines. Remove the line break."
    if given.get("split") and given["split"].lower() not in SPLIT_NAMES:
        return f"the split '{given['split']}' is not known. Use train, val or test."
    return None
