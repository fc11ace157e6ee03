"""From a table's file to its headings and its rows of cells."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from pretune.data.files import ENDINGS, is_image
from pretune.data.split_names import SPLIT_NAMES
from pretune.data.tables.headings import is_known, names_path_and_label
from pretune.errors import InputError, cause_of

SHAPE = "A table has a header such as 'path,label,split', and then rows such as 'cats/1.jpg,cat,train'."
JSON_LINES = (".jsonl", ".ndjson")
_DELIMITERS = ",\t;|"
_ROWS_ABOVE_HEADER = 100
_PATH_AND_REST = re.compile(rf"(.+?(?:{'|'.join(map(re.escape, ENDINGS))}))\s+(.+)", re.IGNORECASE)

Row = tuple[int, list[str]]
"""The line that it starts on, and its cells."""


class NoLabelsError(InputError):
    """A table lists images without labels, as a competition's test set does."""


@dataclass(frozen=True)
class Grid:
    """A table's text in cells, before anybody knows what its columns mean."""

    file: Path
    header: list[str]
    """Empty if it has none."""
    rows: list[Row]
    width: int

    def column(self, index: int) -> list[str]:
        return [cells[index] if index < len(cells) else "" for _, cells in self.rows]

    def name(self, index: int) -> str:
        """Return what the user would call a column by."""
        return (self.header[index] if self.header else "") or str(index + 1)


def read_grid(file: Path) -> Grid:
    text = _read_text(file)
    if file.suffix.lower() in (".json", *JSON_LINES):
        return _of_records(file, _records(file, text))
    readers = [*(partial(_delimited, text, delimiter) for delimiter in _DELIMITERS), partial(_spaced, text)]
    tops = [_top(reader) for reader in readers]
    # The delimiter and the header are found together: a title above the header would mislead a guess at either.
    for find_start in (_known_header, _first_image, _first_pair):
        for reader, top in zip(readers, tops, strict=True):
            if start := find_start(top):
                return _of_rows(file, reader, top[start[0]], is_header=start[1])
    raise NoLabelsError(f"{file} has no header with a 'path' and a 'label' column. Rename or add them. {SHAPE}")


def _read_text(file: Path) -> str:
    try:
        content = file.read_bytes()
        return content.decode(json.detect_encoding(content))
    except OSError as error:
        raise InputError(f"{file} cannot be read: {error.strerror}. Check its permissions.") from error
    except UnicodeError as error:
        raise InputError(f"{file} is not UTF-8 text ({cause_of(error)}). Save it as 'CSV UTF-8'.") from error


def _delimited(text: str, delimiter: str) -> Iterator[Row]:
    """Yield the rows that are not blank."""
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


def _spaced(text: str) -> Iterator[Row]:
    """The image's ending tells where a path with spaces ends. The rest is one label, unless it is all numbers."""
    width = None
    for line, written in enumerate(map(str.strip, io.StringIO(text, newline=None)), 1):
        if not written or written.startswith("#"):
            continue
        cells = written.split()
        if width is None:  # under a header, every word may be a cell
            width = len(cells) if any(map(is_known, cells)) and not any(map(is_image, cells)) else 0
        match = _PATH_AND_REST.fullmatch(written)
        if is_image(cells[-1]) or (len(cells) == width and (not match or match[1] == cells[0])):
            yield line, cells
            continue
        path, *words = [match[1], *match[2].split()] if match else cells
        split = [words.pop()] if words[1:] and words[-1].lower() in SPLIT_NAMES else []
        labels = words if all(word.lstrip("-").isdecimal() for word in words) else [" ".join(words)]
        yield line, [path, *labels, *split]


def _top(reader: Callable[[], Iterator[Row]]) -> list[Row]:
    top: list[Row] = []
    with suppress(csv.Error):
        top.extend(islice(reader(), _ROWS_ABOVE_HEADER + 1))
    return top


def _known_header(top: list[Row]) -> tuple[int, bool] | None:
    """Like the next two, return where the table starts, and whether it starts with a header."""
    for at, (_, cells) in enumerate(top):
        if cells[1:] and any(map(is_image, cells)):
            return None
        if names_path_and_label(cells):
            return at, True
    return None


def _first_image(top: list[Row]) -> tuple[int, bool] | None:
    for at, (_, cells) in enumerate(top):
        if any(map(is_image, cells)):
            has_header = at > 0 and len(top[at - 1][1]) >= len(cells)
            return None if len(cells) < 2 else (at - has_header, has_header)
    return None


def _first_pair(top: list[Row]) -> tuple[int, bool] | None:
    """Ids without endings look like any text. Unlike a label, a heading does not come again below."""
    for at, (_, cells) in enumerate(top[:-1]):
        below = [row for _, row in top[at + 1 :]]
        if len(cells) > 1 and len(below[0]) > 1:
            recurs = any(cell == other for row in below for cell, other in zip(cells, row, strict=False))
            return at, any(map(is_known, cells)) or not recurs
    return None


def _of_rows(file: Path, reader: Callable[[], Iterator[Row]], first: Row, *, is_header: bool) -> Grid:
    header = first[1] if is_header else []
    try:
        rows = [row for row in reader() if row[0] >= first[0] and row[1] != header]
    except csv.Error as error:
        raise InputError(f"{file} cannot be read: {error}. Close each quote, and double those in a cell.") from error
    return Grid(file, header, rows, len(first[1]))


def _records(file: Path, text: str) -> list[tuple[int, Any]]:
    """An array's records are numbered, since they have no lines of their own."""
    line = 0
    try:
        if text.lstrip().startswith("["):
            return [*enumerate(json.loads(text), 1)]
        records = []
        for line, written in enumerate(io.StringIO(text, newline=None), 1):
            records += [(line, json.loads(written))] if written.strip() else []
    except (ValueError, RecursionError) as error:
        where = f"line {line} is no JSON record ({getattr(error, 'msg', error)})" if line else cause_of(error)
        raise InputError(f"{file} cannot be read: {where}. Mend it, or save the table as CSV.") from error
    return records


def _of_records(file: Path, records: list[tuple[int, Any]]) -> Grid:
    if not records or not all(isinstance(record, dict) for _, record in records):
        raise InputError(f'{file} must hold a record for each image, such as {{"path": "cats/1.jpg", "label": "cat"}}.')
    header = [*dict.fromkeys(key for _, record in records for key in record)]
    rows = [(line, [_as_cell(record.get(key)) for key in header]) for line, record in records]
    return Grid(file, header, rows, len(header))


def _as_cell(value: Any) -> str:
    if value is None:
        return ""
    return value.strip() if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
