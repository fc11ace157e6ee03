"""Each row's split, from a column of splits or from flags such as `is_valid`. Ignoring either would mix them."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import compress

from pretune.data.reading import NO_COLUMN
from pretune.data.split_names import SPLIT_NAMES
from pretune.data.tables.columns import YES, Columns
from pretune.data.tables.headings import flagged_split, hints_at_splits, key_of, ranked
from pretune.errors import InputError

SPLIT_CELLS = SPLIT_NAMES | {"dev": "val"}
_IGNORE = f"--set columns.split={NO_COLUMN}"
_MOST_VALUES = 10


def take_splits(columns: Columns, typed: str | None, label: int | None) -> list[str] | None:
    """Return the cells as they are written. The column of the `label` is no candidate: `train` may be a vehicle."""
    if typed and typed.lower() == NO_COLUMN:
        for at in _of_splits(columns, [at for at in columns.free if at != label]):
            columns.take(at)
        return None
    if typed:
        at = columns.given("split", typed)
        is_flag = columns.is_binary(at) and flagged_split(columns.grid.name(at))
        return _from_flags(columns, [at]) if is_flag else columns.take(at)
    free = [at for at in columns.free if at != label]
    if label is None and len(free) == 1:
        return None
    if rivals := columns.by_heading("split", free) or _of_splits(columns, free):
        different = {tuple(columns.grid.column(at)): at for at in rivals}
        return columns.take(columns.only("split", [*different.values()]))
    if flags := [at for at in free if _is_flag(columns, at)]:
        _refuse_a_mark_of_soundness(columns, flags)
        return _from_flags(columns, flags)
    for at in free:
        if hints_at_splits(name := columns.grid.name(at)) and len(columns.values[at]) <= _MOST_VALUES:
            columns.take(at)
            columns.warnings.append(
                f"The column '{name}' of {columns.grid.file.name} is ignored, so pretune cuts splits of its own. "
                "To keep yours, add a column that says train, val or test."
            )
    return None


def _of_splits(columns: Columns, among: list[int]) -> list[int]:
    """Under any heading, a column that speaks of nothing but splits, or of two of them and little else."""

    def speaks_of_splits(values: set[str]) -> bool:
        named = {SPLIT_CELLS.get(value, value) for value in values if value in SPLIT_CELLS or value == "eval"}
        return bool(named) and (values - {""} <= SPLIT_NAMES.keys() or (len(named) > 1 and len(values) <= _MOST_VALUES))

    return [at for at in among if speaks_of_splits(columns.values[at])]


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
    if not cell:
        return "the split is empty. Fill it in on every row, or on none."
    if cell.lower() not in SPLIT_CELLS:
        return f"the split '{cell}' is not known. Use train, val or test, or ignore the column with {_IGNORE}."
    return None
