"""Which of a table's columns holds the labels, which others could, and each row's labels."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import compress
from string import digits
from typing import NamedTuple

from pretune.data.classes import is_code, plain, tidy
from pretune.data.labels import is_no_value, no_labels, one_spelling, whole
from pretune.data.splits import SPLIT_NAMES
from pretune.data.tables.columns import YES, Columns
from pretune.data.tables.documents import (
    could_be_a_class,
    hints_at_labels,
    key_of,
    names_a_fact,
    names_a_group,
    names_an_origin,
    ranked,
)
from pretune.data.tables.grid import NoLabelsError, is_record, leaves_of
from pretune.errors import InputError, some

ONE_LABEL = "pretune gives each image one class."
# "hot dog" beside "hot" and "dog" may be chance, but not in one class of five.
_COMBINED_SHARE = 0.2
_AGREEING_SHARE = 0.9


class _Merits(NamedTuple):
    """What speaks for a column, from the weightiest."""

    is_no_origin: bool
    is_hinted: bool
    """Whether its heading sounds like a label's."""
    is_worded: bool
    is_more_than_a_flag: bool


def named_column(columns: Columns) -> int | None:
    """Return the column that a setting or its heading declares to be the label. Of two, words beat numbers."""
    if columns.reading.label:
        return columns.given("label", columns.reading.label)
    rivals = columns.by_heading("label", [at for at in columns.free if not _holds_splits(columns, at)])
    words = [at for at in rivals if not holds_codes(columns, at)]
    if len(words) == 1 and all(pairs_up(columns, at, words[0]) for at in rivals):
        return words[0]
    if rivals[1:]:
        raise _undecided(columns, rivals)
    return rivals[0] if rivals else None


def guessed_column(columns: Columns) -> int:
    """Choose among the columns whose values repeat. Unless one stands out, the user must choose."""
    if not columns.grid.header and len(columns.free) == 1:
        return columns.free[0]
    rivals = _candidates(columns)
    if not rivals:
        raise columns.lack("label")
    merits = {at: _merits(columns, at) for at in rivals}
    best, *others = sorted(rivals, key=merits.__getitem__, reverse=True)
    if others and not _stands_out(merits[best], [merits[at] for at in others]):
        raise _undecided(columns, [best, *others])
    name = columns.grid.name(best)
    others = [at for at in others if merits[at].is_no_origin or merits[at].is_worded]
    if others := [at for at in others if not names_a_group(columns.grid.name(at))]:
        columns.warnings.append(_rivals_warning(columns, best, others))
    else:
        columns.notes.append(f"The labels are taken from the column '{name}'. columns.label can name another.")
    return best


def warn_of_rivals(columns: Columns, index: int) -> None:
    """Only the heading `label` settles the matter, and not beside its like, nor if the labels are initials."""
    grid, others = columns.grid, worded(columns, repeating(columns))
    alike = [at for at in repeating(columns) if _is_headed_alike(grid.name(at), grid.name(index))]
    rivals = [at for at in alike if not pairs_up(columns, index, at)]
    if all(len(value) < 2 for value in columns.values(index)) and not holds_codes(columns, index):
        rivals += [at for at in others if pairs_up(columns, index, at) and not columns.is_binary(at)]
    if key_of(grid.name(index)) != "label":
        headed = [at for group in ranked("label", grid.header) for at in group if at in repeating(columns)]
        rivals += [at for at in headed if not pairs_up(columns, index, at)]
    if rivals:
        columns.warnings.append(_rivals_warning(columns, index, [*dict.fromkeys(rivals)]))


def repeating(columns: Columns) -> list[int]:
    """Labels repeat, unlike captions or row numbers."""
    most = max(2, 2 * len(columns.grid.rows) // 3)
    return [at for at in columns.free if 1 < len(columns.values(at)) <= most]


def worded(columns: Columns, among: list[int]) -> list[int]:
    return [at for at in among if not columns.is_numeric(at)]


def holds_codes(columns: Columns, index: int) -> bool:
    return columns.is_numeric(index) or all(map(is_code, columns.values(index) - {""}))


def pairs_up(columns: Columns, one: int, other: int) -> bool:
    """Tell whether two columns say the same, on the rows that have a label."""
    written = set(zip(columns.grid.column(one), columns.grid.column(other), strict=True))
    labelled = [pair for pair in written if not is_no_value(pair[0]) and (whole(pair[0]), pair[1]) != ("-1", "")]
    pairs = {(whole(first), plain(tidy(second))) for first, second in labelled}
    return len(pairs) == len({first for first, _ in pairs}) == len({second for _, second in pairs if second})


def _is_headed_alike(heading: str, chosen: str) -> bool:
    """Tell `corrected_label` or `label_2` beside `label`, and `subcategory` beside `category`."""
    return key_of(heading).rstrip(digits).endswith(key_of(chosen)) and not names_a_fact(heading)


def _holds_splits(columns: Columns, index: int) -> bool:
    """A tool may head its splits `category`. But under `label`, or with no other column, a train is a vehicle."""
    if key_of(columns.grid.name(index)) == "label" or not columns.free[1:]:
        return False
    values = columns.values(index) - {""}
    return bool(values) and values <= SPLIT_NAMES.keys()


def _candidates(columns: Columns) -> list[int]:
    """Sizes, dates and records are labels only for want of anything else. A number is no rival of its own name."""
    every = repeating(columns)
    facts = [at for at in every if names_a_fact(columns.grid.name(at)) or is_record(max(columns.values(at)))]
    rivals = [at for at in every if at not in facts] or every
    words = worded(columns, rivals)
    return [at for at in rivals if at in words or not any(pairs_up(columns, at, other) for other in words)]


def _merits(columns: Columns, index: int) -> _Merits:
    name = columns.grid.name(index)
    is_worded = not columns.is_numeric(index)
    return _Merits(
        not names_an_origin(name), hints_at_labels(name), is_worded, is_worded and not columns.is_binary(index)
    )


def _stands_out(best: _Merits, others: list[_Merits]) -> bool:
    """Numbers need a telling heading, and even so they do not beat words that may be labels."""
    if best in others or not best.is_no_origin:
        return False
    return best.is_worded or (best.is_hinted and not any(each.is_no_origin and each.is_worded for each in others))


def _rivals_warning(columns: Columns, index: int, rivals: list[int]) -> str:
    return (
        f"The labels are taken from the column '{columns.grid.name(index)}', though others could be the label too. "
        f"To settle it, use {_choices(columns, [index, *rivals])}."
    )


def _undecided(columns: Columns, rivals: list[int]) -> NoLabelsError:
    names = " and ".join(f"'{columns.grid.name(at)}'" for at in rivals[:5])
    return NoLabelsError(
        f"{columns.grid.file}: the columns {names} could each be the label. Use {_choices(columns, rivals)}."
    )


def _choices(columns: Columns, rivals: list[int]) -> str:
    """Each setting comes with the classes that it gives, so that the user need not open the table."""
    choices = []
    for at in rivals[:8]:
        classes = sorted({cell[:30] for cell in columns.grid.column(at) if cell})
        choices.append(f"{columns.advice('label', at)} (for {some(classes, 3)})")
    return ", or ".join(choices)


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
