"""From a table's file to its headings and its rows. Each value inside a cell of JSON becomes a column."""

import ast
import csv
import io
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import mode
from typing import Any

from pretune.data.files import ENDINGS, JSON_LINES, is_image
from pretune.data.splits import SPLIT_NAMES
from pretune.data.tables.documents import Record, has_lines, is_known, json_records, names_path_and_label, xml_records
from pretune.errors import InputError, cause_of

SHAPE = "A table has a header such as 'path,label,split', and then rows such as 'cats/1.jpg,cat,train'."
_DELIMITERS = ",\t;|"
_ROWS_ABOVE_HEADER = 100
_MOST_KEYS = 5000
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')
_PATH_AND_REST = re.compile(rf"(.+?(?:{'|'.join(map(re.escape, ENDINGS))}))\s+(.+)", re.IGNORECASE)

Row = tuple[int, list[str]]
"""The line that it starts on, and its cells."""

_Leaves = dict[str, list[str]]
"""The distinct values under each path of keys."""
_MOST_NESTED_KEYS = 200  # more are data themselves, such as a score for each class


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
    unit: str = "line"
    """What the rows' numbers count."""
    opened: frozenset[int] = frozenset()
    """The columns of records, whose values have been given columns of their own."""

    def place(self, index: int) -> str:
        """Return where the user finds a row."""
        return f"{self.unit} {self.rows[index][0]}"

    def column(self, index: int) -> list[str]:
        return [cells[index] if index < len(cells) else "" for _, cells in self.rows]

    def name(self, index: int) -> str:
        """Return what the user would call a column by."""
        return (self.header[index] if self.header else "") or str(index + 1)


def read_grid(file: Path) -> Grid:
    text = _read_text(file)
    if file.suffix.lower() == ".xml":
        return _of_records(file, xml_records(file, text), "record")
    if file.suffix.lower() in (".json", *JSON_LINES) or _JSON_START.match(text):
        return _of_records(file, json_records(file, text), "line" if has_lines(file, text) else "record")
    # R's write.table puts spaces between quoted cells.
    delimiters = _DELIMITERS + " " if '" "' in text.partition("\n")[0] else _DELIMITERS
    readers = [*(partial(_delimited, text, delimiter) for delimiter in delimiters), partial(_spaced, text)]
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
    """The first row may lack its label."""
    with_images = [at for at, (_, cells) in enumerate(top) if any(map(is_image, cells))]
    if not with_images:
        return None
    first, width = with_images[0], _usual_width([top[at] for at in with_images])
    if width < 2:
        return None
    has_header = first > 0 and len(top[first - 1][1]) >= max(2, len(top[first][1]))
    return first - has_header, has_header


def _usual_width(rows: list[Row]) -> int:
    """Return the first row's width, or that of most rows if it is larger."""
    return max(len(rows[0][1]), mode(len(cells) for _, cells in rows))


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
    header = _with_row_numbers(header, rows)
    return Grid(file, header, rows, len(header) or _usual_width(rows))


def _with_row_numbers(header: list[str], rows: list[Row]) -> list[str]:
    """R numbers the rows in a column that has no heading."""
    if not (header and rows) or any(len(cells) != len(header) + 1 for _, cells in rows):
        return header
    for at, widened in ((0, ["", *header]), (-1, [*header, ""])):
        if len({cells[at] for _, cells in rows if cells[at].isdecimal()}) == len(rows):
            return widened
    return header


def _of_records(file: Path, records: list[tuple[int, Record]], unit: str) -> Grid:
    header = [*dict.fromkeys(key for _, record in records for key in record)]
    if len(header) > _MOST_KEYS:
        raise InputError(f"{file} is no table, since its records have {len(header):,} different keys. {SHAPE}")
    rows = [(line, [as_cell(record.get(key)) for key in header]) for line, record in records]
    return Grid(file, header, rows, len(header), unit)


def as_cell(value: Any) -> str:
    if value is None:
        return ""
    return value.strip() if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def with_nested_columns(grid: Grid) -> Grid:
    """The new columns come last, so that the others keep their numbers."""
    header, added, opened = [*grid.header], list[list[str]](), set[int]()
    for at, heading in enumerate(grid.header):
        if (rows := _opened(grid, at)) is None:
            continue
        opened.add(at)
        keys = [*dict.fromkeys(key for leaves in rows for key in leaves)][:_MOST_NESTED_KEYS]
        header += [heading + key for key in keys]
        added += [[_as_one_cell(leaves.get(key, [])) for leaves in rows] for key in keys]
    if not added:
        return replace(grid, opened=frozenset(opened))
    every = zip(*map(grid.column, range(grid.width)), *added, strict=True)
    lines = [(line, [*cells]) for (line, _), cells in zip(grid.rows, every, strict=True)]
    return replace(grid, header=header, rows=lines, width=len(header), opened=frozenset(opened))


def leaves_of(cell: str) -> _Leaves | None:
    """Return nothing for a cell that holds neither a map nor a list, in JSON's spelling or in Python's."""
    if not cell.startswith(("[", "{")):
        return None
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError):
            value = parse(cell)
            return _gathered(value) if isinstance(value, dict | list) else None
    return None


def is_record(label: str) -> bool:
    """Tell a tool's nested annotation from a class's name."""
    return label.startswith(("{'", '{"', "[{"))


def _opened(grid: Grid, index: int) -> list[_Leaves] | None:
    """Return each row's values if the column holds records and nothing else."""
    rows = []
    for _, cells in grid.rows:
        cell = cells[index] if index < len(cells) else ""
        leaves = leaves_of(cell) if cell else {}
        if leaves is None or "" in leaves:
            return None
        rows.append(leaves)
    return rows if any(grid.column(index)) else None


def _gathered(value: Any) -> _Leaves:
    leaves = defaultdict[str, dict[str, None]](dict)
    for key, text in _walk(value, ""):
        if text:
            leaves[key][text] = None
    return {key: [*texts] for key, texts in leaves.items()}


def _walk(value: Any, key: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, list):
        for each in value:
            yield from _walk(each, key)
    elif isinstance(value, dict) and all(str(name).isdecimal() and isinstance(value[name], dict) for name in value):
        yield from _walk([*value.values()], key)  # records under their ids
    elif isinstance(value, dict) and key and all(each is True for each in value.values()):  # ticked boxes
        yield from ((key, str(name)) for name in value)
    elif isinstance(value, dict):
        for name, each in value.items():
            yield from _walk(each, f"{key}.{name}")
    else:
        yield key, as_cell(value) if isinstance(value, str | int | float | None) else str(value)


def _as_one_cell(values: list[str]) -> str:
    return as_cell(values) if values[1:] else "".join(values)
