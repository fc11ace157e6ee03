"""Which of a table's columns holds the labels, and which others could."""

from string import digits
from typing import NamedTuple

from pretune.data.classes import is_code, plain, tidy
from pretune.data.split_names import SPLIT_NAMES
from pretune.data.tables.columns import Columns
from pretune.data.tables.grid import NoLabelsError
from pretune.data.tables.headings import hints_at_labels, key_of, names_a_fact, names_a_group, names_an_origin, ranked
from pretune.data.tables.nested import is_record
from pretune.data.unlabelled import is_no_value
from pretune.data.whole_numbers import whole
from pretune.errors import some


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
