"""Each row's labels, from one column or from a one-hot column for each class."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import compress

from pretune.data.classes import tidy
from pretune.data.tables.columns import YES, Columns
from pretune.data.tables.headings import could_be_a_class, key_of
from pretune.data.tables.label_column import guessed_column, holds_codes, pairs_up, repeating, warn_of_rivals, worded
from pretune.data.tables.nested import leaves_of
from pretune.data.unlabelled import no_labels
from pretune.data.whole_numbers import one_spelling, whole
from pretune.errors import InputError, some

ONE_LABEL = "pretune gives each image one class."
# "hot dog" beside "hot" and "dog" may be chance, but not in one class of five.
_COMBINED_SHARE = 0.2
_AGREEING_SHARE = 0.9


@dataclass(frozen=True)
class Labels:
    """What a table calls its images."""

    of_rows: list[tuple[str, ...]]
    """A labelled row has one, and an unlabelled one has none."""
    words: dict[str, str] = field(default_factory=dict)
    """For labels that are numbers, the names that stand beside them."""
    missing: Collection[str] = ()
    """What stood in place of a class on some of the unlabelled rows."""


def take_labels(columns: Columns, named: int | None) -> Labels:
    is_given = bool(columns.reading.label)
    if not is_given and (binary := _one_hot_columns(columns, named)):
        return _cleaned(columns, _one_hot(columns, binary), {})
    at = guessed_column(columns) if named is None else named
    cells = columns.take(at)
    listed = {cell: _labels_in(cell) for cell in set(cells)}
    rows = [listed[cell] for cell in cells]
    if is_given:
        return _cleaned(columns, rows, {})
    labels = _cleaned(columns, rows, _words_beside(columns, at) if holds_codes(columns, at) else {})
    _refuse_combinations(columns, at, {label for row in set(labels.of_rows) for label in row})
    if named is not None:
        warn_of_rivals(columns, at)
    return labels


def _cleaned(columns: Columns, rows: list[tuple[str, ...]], words: dict[str, str]) -> Labels:
    """Leave out what means "no label", and spell each number in one way."""
    reading, distinct = columns.reading, set(rows)
    names = {label for row in distinct for label in row}
    said = {name: words[whole(name)] for name in names if whole(name) in words}
    missing = no_labels(names, reading)
    missing_words = no_labels({*said.values()} - {""}, reading)
    missing |= {name for name, word in said.items() if word in missing_words and not reading.keeps(name)}
    if names <= missing:
        raise columns.lack("label")
    spelt = one_spelling(names - missing, reading)
    kept = {row: tuple(dict.fromkeys(spelt[label] for label in row if label in spelt)) for row in distinct}
    return Labels(
        [kept[row] for row in rows], {spelt[name]: said[name] for name in sorted(said.keys() & spelt)}, missing
    )


def _one_hot_columns(columns: Columns, named: int | None) -> list[int]:
    """Flags that are seldom set, as for dark or deleted photos, are no classes beside a column that may be."""
    if not columns.grid.header or not (named is None or could_be_a_class(columns.grid.name(named))):
        return []
    binary = [at for at in columns.free if columns.is_binary(at) and columns.values(at) != {""}]
    if not binary[1:] or (named is not None and named not in binary):
        return []
    ones = [sum(cell.lower() in YES for cell in row) for row in zip(*map(columns.grid.column, binary), strict=True)]
    if named is not None:
        return binary if {*ones} == {1} else []
    has_rival = any(at not in binary for at in repeating(columns))
    return [] if has_rival and 2 * ones.count(0) >= len(ones) else binary


def _one_hot(columns: Columns, binary: list[int]) -> list[tuple[str, ...]]:
    names = [tidy(columns.grid.name(at)) for at in binary]
    flags = [columns.flags(at, may_lack=True) for at in binary]
    rows = [tuple(compress(names, row)) for row in zip(*flags, strict=True)]
    for at in worded(columns, repeating(columns))[:1]:
        if not columns.values(at) & {*map(str.lower, names)}:
            columns.warnings.append(
                f"The classes are the columns {some(names)}. If the labels are under '{columns.grid.name(at)}' "
                f"instead, use {columns.advice('label', at)}."
            )
    return rows


def _labels_in(cell: str) -> tuple[str, ...]:
    """Tools write a list, or a map around one, even for a single label."""
    leaves = leaves_of(cell)
    if leaves is not None and len(leaves) < 2:
        return tuple(tidy(label) for labels in leaves.values() for label in labels)
    if "\n" in cell or "\r" in cell:
        return (cell,)  # which is refused, and must not be tidied into a sound label
    return (tidy(cell),) if cell else ()


def _refuse_combinations(columns: Columns, index: int, labels: Collection[str]) -> None:
    parts = {label: {*re.split(r"\s*[|;,]\s*" if re.search("[|;,]", label) else " ", label)} for label in labels}
    several = sorted(label for label in labels if len(parts[label]) > 1)
    is_plural = key_of(columns.grid.name(index)) in ("labels", "tags", "classes", "categories")
    few_words = len(labels) > len(set().union(*parts.values()))
    combined = several if is_plural and few_words else [label for label in several if parts[label] <= {*labels}]
    combined = combined or [label for label in several if re.fullmatch(r"\d+( \d+)+", label)]
    if len(combined) >= _COMBINED_SHARE * len(labels) or any(re.search("[|;]", label) for label in combined):
        raise InputError(
            f"{columns.grid.file}: '{combined[0]}' could be several labels, or one class's name. {ONE_LABEL} Keep one "
            f"label on each row, or take each cell as a class with {columns.advice('label', index)}."
        )


def _words_beside(columns: Columns, index: int) -> dict[str, str]:
    """Return the names by whole number."""
    grid = columns.grid
    with_words = [at for at in worded(columns, columns.free) if not columns.is_binary(at)]
    paired = [at for at in with_words if pairs_up(columns, index, at)]
    if not paired:
        slipped = [at for at in with_words if _nearly_pairs_up(columns, index, at)]
        for at in (columns.by_heading("label", with_words) or slipped)[:1]:
            columns.free.remove(at)
            columns.warnings.append(
                f"The classes are the numbers under '{grid.name(index)}', which do not pair up with the names under "
                f"'{grid.name(at)}'. To use those, add {columns.advice('label', at)}."
            )
        return {}
    at = columns.only("label", columns.by_heading("label", paired) or paired)
    columns.notes.append(
        f"The model reads the names under '{grid.name(at)}' for the numbers under '{grid.name(index)}'."
    )
    pairs = Counter(zip(grid.column(index), columns.take(at), strict=True))
    return {whole(code): tidy(name) for (code, name), _ in reversed(pairs.most_common())}  # the commonest spelling


def _nearly_pairs_up(columns: Columns, codes: int, names: int) -> bool:
    """Tell whether each number has a name of its own, but for a few slips."""
    pairs = Counter(zip(columns.grid.column(codes), columns.grid.column(names), strict=True))
    usual = {code: name for (code, name), _ in reversed(pairs.most_common())}
    agreeing = sum(pairs[pair] for pair in usual.items())
    return len({*usual.values()}) == len(usual) and agreeing >= _AGREEING_SHARE * pairs.total()
