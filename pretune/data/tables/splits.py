"""Each row's split, from a column of splits or from flags such as `is_valid`. Ignoring either would mix them."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from itertools import compress

from pretune.data.reading import NO_COLUMN
from pretune.data.split_names import SPLIT_NAMES
from pretune.data.tables.columns import YES, Columns
from pretune.data.tables.headings import flagged_split, hints_at_splits, key_of, ranked
from pretune.data.unlabelled import is_no_value
from pretune.data.whole_numbers import whole
from pretune.errors import InputError, some

SPLIT_CELLS = SPLIT_NAMES | {"dev": "val", "validate": "val"}
_UNASSIGNED = re.compile(r"(?i)un(assigned|specified|set|split)|not.?(assigned|set)|automatic|default")
_NUMBERED = re.compile(r"(fold|split|set|part)?[\W_]?\d+(\.0+)?")
_IGNORE = f"--set columns.split={NO_COLUMN}"
_MOST_VALUES = 10
# Folds are about equal in size. A training split is at least this much larger than any other.
_TRAINING_LEAD = 1.4


def take_splits(columns: Columns, label: int | None) -> list[str]:
    """Return no cells if the table has no splits. The `label` is no candidate, since `train` may be a vehicle."""
    typed, free = columns.reading.split, [at for at in columns.free if at != label]
    numbered = [at for at in free if _may_number_splits(columns, at)]
    if typed and typed.lower() == NO_COLUMN:
        for at in _of_splits(columns, free) + (numbered if label is not None or free[1:] else []):
            columns.take(at)
        return []
    if typed:
        at = columns.given("split", typed)
        if columns.is_binary(at) and flagged_split(columns.grid.name(at)):
            return _from_flags(columns, [at])
        return _from_numbers(columns, at) or _from_words(columns, at)
    if label is None and len(free) == 1:
        return []
    with_words = [at for at in free if at not in numbered]
    if rivals := columns.by_heading("split", with_words) or _of_splits(columns, with_words):
        different = {tuple(columns.grid.column(at)): at for at in rivals}
        return _from_words(columns, columns.only("split", [*different.values()]))
    if flags := [at for at in free if _is_flag(columns, at)]:
        _refuse_a_mark_of_soundness(columns, flags)
        return _from_flags(columns, flags)
    is_no_fold = len(numbered) == 1 and "fold" not in key_of(columns.grid.name(numbered[0]))
    if is_no_fold and (splits := _from_numbers(columns, numbered[0])):
        return splits
    for at in free:
        name = columns.grid.name(at)
        if at in numbered or (hints_at_splits(name) and len(columns.values(at)) <= _MOST_VALUES):
            columns.take(at)
            columns.warnings.append(
                f"The column '{name}' of {columns.grid.file.name} is ignored, so pretune cuts splits of its own. "
                "To keep yours, add a column that says train, val or test."
            )
    return []


def _as_word(cell: str) -> str:
    """Return `train` for `train_2`, and nothing for a cell that leaves the split to pretune."""
    word = re.sub(r"[\W_]*\d+$", "", cell).lower()
    if word in SPLIT_CELLS:
        return word
    return "" if is_no_value(cell) or _UNASSIGNED.fullmatch(cell) else cell


def _from_words(columns: Columns, index: int) -> list[str]:
    cells = columns.take(index)
    words = {cell: _as_word(cell) for cell in set(cells)}
    return _with_unassigned(columns, [words[cell] for cell in cells])


def _with_unassigned(columns: Columns, splits: list[str]) -> list[str]:
    if not any(splits):
        return []
    if unassigned := splits.count(""):
        name = columns.grid.file.name
        columns.notes.append(f"The rows of {name} that have no split ({unassigned:,}) join the training images.")
    return [split or "train" for split in splits]


def _may_number_splits(columns: Columns, index: int) -> bool:
    name = columns.grid.name(index)
    is_headed = ranked("split", [name]) or (hints_at_splits(name) and len(columns.values(index)) <= _MOST_VALUES)
    values = columns.values(index) - {""} if is_headed else set()
    return bool(values) and all(map(_NUMBERED.fullmatch, values))


def _from_numbers(columns: Columns, index: int) -> list[str]:
    """Of two numbers, the commoner is for training. Three must count up from training to testing."""
    cells = [whole(_as_word(cell)) for cell in columns.grid.column(index)]
    counts = Counter(filter(None, cells))
    if len(counts) not in (2, 3) or not all(map(str.isdecimal, counts)):
        return []
    (commonest, most), (second, fewer) = counts.most_common(2)
    order = sorted(counts, key=int) if len(counts) == 3 else [commonest, second]
    if order[0] != commonest or most < _TRAINING_LEAD * fewer:
        return []
    meanings = dict(zip(order, ("train", "val", "test") if order[2:] else ("train", "test"), strict=True))
    columns.take(index)
    told = some([f"{number} as {split}" for number, split in meanings.items()])
    text = f"The splits under '{columns.grid.name(index)}' are numbers, and pretune reads {told}."
    if columns.reading.split:
        columns.notes.append(text)
    else:
        columns.warnings.append(
            f"{text} If that is right, {columns.advice('split', index)} confirms it. If not, write train, val and "
            f"test there, or use {_IGNORE}."
        )
    return _with_unassigned(columns, [meanings.get(cell, "") for cell in cells])


def _of_splits(columns: Columns, among: list[int]) -> list[int]:
    """Under any heading, a column that speaks of nothing but splits, or of two of them and little else."""

    def speaks_of_splits(values: set[str]) -> bool:
        if len(values) > _MOST_VALUES**2:
            return False
        words = {*map(_as_word, values)} - {""}
        named = {SPLIT_CELLS.get(word, word) for word in words if word in SPLIT_CELLS or word == "eval"}
        if len(named) > 1:
            return len(words) <= _MOST_VALUES
        return bool(named) and all(value in SPLIT_NAMES or not _as_word(value) for value in values)

    return [at for at in among if speaks_of_splits(columns.values(at))]


def _is_flag(columns: Columns, index: int) -> bool:
    """In a one-hot table, a column headed `train` is a class."""
    name = columns.grid.name(index)
    has_labels = bool(ranked("label", columns.grid.header))
    return bool(flagged_split(name)) and columns.is_binary(index) and (has_labels or key_of(name).startswith("is"))


def _refuse_a_mark_of_soundness(columns: Columns, flags: list[int]) -> None:
    for at in flags:
        name, cells = columns.grid.name(at), columns.grid.column(at)
        says_valid = "valid" in key_of(name).replace("validation", "")
        if says_valid and 2 * sum(cell.lower() in YES for cell in cells) > len(cells):
            raise InputError(
                f"{columns.grid.file}: '{name}' is true on most rows, so it could mark the validation images, or the "
                f"rows that are sound. For the first, use --set columns.split={name}. For the second, remove the "
                f"other rows, and use {_IGNORE}."
            )


def _from_flags(columns: Columns, flags: list[int]) -> list[str]:
    """An unflagged row is for training, unless those rows have a flag of their own."""
    asked = [flagged_split(columns.grid.name(at)) or "" for at in flags]
    otherwise = next((split for split in ("train", "test", "val") if split not in asked), "")
    splits = []
    for row in zip(*map(columns.flags, flags), strict=True):
        splits.append(" and ".join(compress(asked, row)) or otherwise)
    return splits


def by_folders(classes: Mapping[str, list[str]]) -> dict[str, dict[str, list[str]]]:
    """Return the images by split if each lies in a split's folder, as in `train/1.jpg` beside `test/2.jpg`."""
    images: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for label, paths in classes.items():
        for path in paths:
            folders = [name.lower() for name in path.split("/")[:-1] if name != label]
            splits = {SPLIT_CELLS[name] for name in folders if name in SPLIT_CELLS}
            if len(splits) != 1:
                return {}
            images[splits.pop()][label].append(path)
    return images if "train" in images and len(images) > 1 else {}


def split_problem(cell: str) -> str | None:
    if cell.lower() not in SPLIT_CELLS:
        return f"the split '{cell}' is not known. Use train, val or test, or ignore the column with {_IGNORE}."
    return None
