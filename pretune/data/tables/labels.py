"""Each row's labels, from one column or from a one-hot column for each class."""

import ast
import re
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import compress

from pretune.data.classes import is_code, plain, tidy
from pretune.data.tables.columns import YES, Columns
from pretune.data.tables.headings import could_be_a_class, key_of
from pretune.errors import InputError, some

ONE_LABEL = "pretune gives each image one class."
# "hot dog" beside "hot" and "dog" may be chance, but not in one class of five.
_COMBINED_SHARE = 0.2
_NO_VALUE = re.compile(r"nan|null|n/a|\?|-|#[A-Z/0]+[!?]?", re.IGNORECASE)


@dataclass(frozen=True)
class Labels:
    """What a table calls its images."""

    of_rows: list[tuple[str, ...]]
    """A sound row has one."""
    words: dict[str, str] = field(default_factory=dict)
    """For labels that are numbers, the names that stand beside them."""


def named_column(columns: Columns, typed: str | None) -> int | None:
    """Return the column that a setting or its heading declares to be the label. Of two, words beat numbers."""
    if typed:
        return columns.given("label", typed)
    rivals = columns.by_heading("label", columns.free)
    worded = [at for at in rivals if not _holds_codes(columns, at)]
    if len(worded) == 1 and all(_pairs_up(columns, at, worded[0]) for at in rivals):
        return worded[0]
    return columns.only("label", rivals) if rivals else None


def take_labels(columns: Columns, named: int | None, *, is_given: bool) -> Labels:
    binary = [at for at in columns.free if columns.is_binary(at) and columns.values[at] != {""}]
    could_be_one_hot = binary[1:] and columns.grid.header and not is_given
    is_among_them = named is not None and named in binary and could_be_a_class(columns.grid.name(named))
    if could_be_one_hot and (named is None or (is_among_them and _has_one_a_row(columns, binary))):
        return _one_hot(columns, binary)
    at = _guessed_column(columns) if named is None else named
    cells = columns.take(at)
    if not any(cells):
        raise columns.lack("label")
    listed = {cell: _labels_in(cell) for cell in set(cells)}
    if missing := sorted(cell for cell in listed if _NO_VALUE.fullmatch(cell)):
        columns.warnings.append(f"The label '{missing[0]}' is taken for a class. If it means none, remove those rows.")
    if is_given:
        return Labels([listed[cell] for cell in cells])
    _refuse_combinations(columns, at, {label for labels in listed.values() for label in labels})
    return Labels([listed[cell] for cell in cells], _words_beside(columns, at) if _holds_codes(columns, at) else {})


def _one_hot(columns: Columns, binary: list[int]) -> Labels:
    names = [tidy(columns.grid.name(at)) for at in binary]
    rows = [tuple(compress(names, row)) for row in zip(*map(columns.flags, binary), strict=True)]
    for at in _worded(columns, _repeating(columns))[:1]:
        if not columns.values[at] & {*map(str.lower, names)}:
            columns.warnings.append(
                f"The classes are the columns {some(names)}. If the labels are under '{columns.grid.name(at)}' "
                f"instead, use --set 'columns.label={columns.grid.name(at)}'."
            )
    return Labels(rows)


def _has_one_a_row(columns: Columns, binary: list[int]) -> bool:
    rows = zip(*map(columns.grid.column, binary), strict=True)
    return all(sum(cell.lower() in YES for cell in row) == 1 for row in rows)


def _guessed_column(columns: Columns) -> int:
    """Words are likelier to be labels than numbers are."""
    grid = columns.grid
    if not grid.header and len(columns.free) == 1:
        return columns.free[0]
    repeating = _repeating(columns)
    rivals = _worded(columns, repeating) or repeating
    if not rivals or (grid.header and rivals[1:]):
        raise columns.lack("label")
    at = columns.only("label", rivals)
    columns.notes.append(f"The labels are taken from the column '{grid.name(at)}'. columns.label can name another.")
    return at


def _repeating(columns: Columns) -> list[int]:
    """Labels repeat, unlike captions or row numbers."""
    most = max(2, 2 * len(columns.grid.rows) // 3)
    return [at for at in columns.free if 1 < len(columns.values[at]) <= most]


def _worded(columns: Columns, among: list[int]) -> list[int]:
    return [at for at in among if not all(map(_is_number, columns.values[at]))]


def is_record(label: str) -> bool:
    """Tell a tool's nested annotation from a class's name."""
    return label.startswith(("{'", '{"'))


def _labels_in(cell: str) -> tuple[str, ...]:
    """Tools write a list, or a map around one, even for a single label."""
    if "\n" in cell or "\r" in cell:
        return (cell,)  # which is refused, and must not be tidied into a sound label
    if cell.startswith(("[", "{")):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError):
            value = ast.literal_eval(cell)
            [listed] = value.values() if isinstance(value, dict) else [value]
            if isinstance(listed, list):
                return tuple(tidy(str(each)) for each in listed)
    return (tidy(cell),) if cell else ()


def _refuse_combinations(columns: Columns, index: int, labels: Collection[str]) -> None:
    parts = {label: {*re.split(r"\s*[|;,]\s*" if re.search("[|;,]", label) else " ", label)} for label in labels}
    several = sorted(label for label in labels if len(parts[label]) > 1)
    is_plural = key_of(columns.grid.name(index)) in ("labels", "tags", "classes", "categories")
    few_words = len(labels) > len(set().union(*parts.values()))
    combined = several if is_plural and few_words else [label for label in several if parts[label] <= {*labels}]
    combined = combined or [label for label in several if re.fullmatch(r"\d+( \d+)+", label)]
    if len(combined) >= _COMBINED_SHARE * len(labels) or any(re.search("[|;]", label) for label in combined):
        name = columns.grid.name(index)
        raise InputError(
            f"{columns.grid.file}: '{combined[0]}' could be several labels, or one class's name. {ONE_LABEL} Keep one "
            f"label on each row, or take each cell as a class with --set 'columns.label={name}'."
        )


def _words_beside(columns: Columns, index: int) -> dict[str, str]:
    grid = columns.grid
    worded = [at for at in _worded(columns, columns.free) if not columns.is_binary(at)]
    paired = [at for at in worded if _pairs_up(columns, index, at)]
    if not paired:
        for at in columns.by_heading("label", worded)[:1]:
            columns.warnings.append(
                f"The classes are the numbers under '{grid.name(index)}', which do not pair up with the names under "
                f"'{grid.name(at)}'. To use those, add --set 'columns.label={grid.name(at)}'."
            )
        return {}
    at = columns.only("label", columns.by_heading("label", paired) or paired)
    columns.notes.append(
        f"The model reads the names under '{grid.name(at)}' for the numbers under '{grid.name(index)}'."
    )
    pairs = Counter(zip(grid.column(index), grid.column(at), strict=True))
    return {code: tidy(name) for (code, name), _ in reversed(pairs.most_common())}  # the commonest spelling


def _pairs_up(columns: Columns, one: int, other: int) -> bool:
    written = set(zip(columns.grid.column(one), columns.grid.column(other), strict=True))
    pairs = {(first, plain(tidy(second))) for first, second in written}
    return len(pairs) == len({first for first, _ in pairs}) == len({second for _, second in pairs if second})


def _holds_codes(columns: Columns, index: int) -> bool:
    return all(is_code(value) or _is_number(value) for value in columns.values[index])


def _is_number(text: str) -> bool:
    return bool(re.fullmatch(r"[-+]?[\d.,]*", text))
