"""One table's images, each with its label, split and group, or else all that is wrong with its rows."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from itertools import compress
from pathlib import Path

from pretune.data.dataset import NO_COLUMN, PICKS, Reading
from pretune.data.files import ENDINGS, is_image, lies_in, written_path
from pretune.data.inventory import Inventory
from pretune.data.labels import from_spreadsheet_text, is_no_value, left_out_warning, whole
from pretune.data.masks import without_masks
from pretune.data.splits import SPLIT_NAMES, split_in
from pretune.data.tables.columns import YES, Columns, Wanted, locate_rows
from pretune.data.tables.documents import flagged_split, hints_at_splits, key_of, names_a_group, ranked
from pretune.data.tables.grid import SHAPE, Grid, is_record, read_grid, with_nested_columns
from pretune.data.tables.labels import ONE_LABEL, named_column, take_labels
from pretune.errors import InputError, bullets, some

PICKED = "picked"
SPLIT_CELLS = SPLIT_NAMES | {"dev": "val", "validate": "val"}
_UNASSIGNED = re.compile(r"(?i)un(assigned|specified|set|split)|not.?(assigned|set)|automatic|default")
_NUMBERED = re.compile(r"(fold|split|set|part)?[\W_]?\d+(\.0+)?")
_IGNORE = f"--set columns.split={NO_COLUMN}"
_MOST_VALUES = 10
# Folds are about equal in size. A training split is at least this much larger than any other.
_TRAINING_LEAD = 1.4

_Problems = dict[int, str]
"""By the row's index."""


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


def take_groups(columns: Columns) -> list[str]:
    """A row without a group has an empty one."""
    if not columns.reading.group:
        return [""] * len(columns.grid.rows)
    cells = columns.take(columns.given("group", columns.reading.group))
    groups = {cell: "" if is_no_value(cell) else whole(cell) for cell in set(cells)}
    return [groups[cell] for cell in cells]


def take_picks(columns: Columns) -> list[str]:
    """Return no cells unless `pretune label` has written the table."""
    at = picks_column(columns.grid)
    return [] if at is None else [cell.lower() for cell in columns.take(at)]


def group_notes(columns: Columns) -> list[str]:
    """Point out a column that nothing has taken, if it plainly names groups."""
    grid = columns.grid
    named = [at for at in columns.free if names_a_group(grid.name(at))]
    for at in [] if columns.reading.group else named:
        cells = [cell for cell in grid.column(at) if not is_no_value(cell)]
        if 1 < len(set(cells)) < len(cells):
            return [
                f"Several images share their '{grid.name(at)}', and would flatter the scores if some were trained on "
                f"and others scored. To keep them together, use {columns.advice('group', at)}."
            ]
    return []


def read_table(file: Path, reading: Reading, own_split: str | None = None) -> Inventory:
    """The rows of a table without splits all belong to its `own_split`, or else to the splits' folders."""
    columns = _columns_of(file, reading)
    picks = take_picks(columns)
    groups = take_groups(columns)
    paths = columns.take_paths()
    named = named_column(columns)
    splits = take_splits(columns, named)
    labels = take_labels(columns, named)
    asks_folders = not (splits or reading.split or split_in(file.stem)[0] or own_split)
    splits = splits or [own_split or "train"] * len(paths)

    problems: _Problems = {}
    rows: dict[int, Wanted] = {}
    unlabelled: dict[int, Wanted] = {}
    for at, (path, own, split, group) in enumerate(zip(paths, labels.of_rows, splits, groups, strict=True)):
        if not own:
            unlabelled[at] = Wanted(written_path(path), "", SPLIT_CELLS.get(split.lower(), "train"))
        elif problem := _cell_problem(path, own) or split_problem(split):
            problems[at] = problem
        else:
            rows[at] = Wanted(written_path(path), own[0], SPLIT_CELLS[split.lower()], group)
    _refuse(columns.grid, problems)
    inventory = _located(columns.grid, rows)
    if os.path.relpath(inventory.root, file.parent).startswith(os.pardir):
        columns.notes.append(f"The images of {file.name} are found from the folder above it.")
    if asks_folders and (images := by_folders(inventory.images["train"])):
        inventory = replace(inventory, images=images)
        columns.notes.append("The splits are the folders that the images lie in. columns.split=none ignores them.")
    # A value from inside a record may describe a region or an annotator as well as the image.
    is_guess = named is None or (not reading.label and "." in columns.grid.name(named) and bool(columns.grid.opened))
    notes = [*columns.notes, *group_notes(columns)]
    inventory = replace(inventory, words=labels.words, warnings=columns.warnings, notes=notes, is_guess=is_guess)
    if unlabelled:
        inventory = _with_unlabelled(inventory, columns.grid, unlabelled, labels.missing)
    if picks:
        inventory = _with_picks(inventory, columns.grid, dict(sorted((rows | unlabelled).items())), picks)
    return without_masks(inventory, reading)


def read_groups(file: Path, reading: Reading) -> Inventory:
    """Return a table's groups and the notes on them, for images whose classes are not its to give."""
    columns = _columns_of(file, reading)
    groups = take_groups(columns)
    paths = columns.take_paths()
    if not reading.group:
        return Inventory(file.parent, {}, notes=group_notes(columns))
    rows = [Wanted(written_path(path), "", "train", group) for path, group in zip(paths, groups, strict=True)]
    return _located(columns.grid, {at: row for at, row in enumerate(rows) if paths[at]})


def require_classes(inventory: Inventory, file: Path) -> Inventory:
    if len(inventory.classes) < 2:
        cause = f"{file} cannot be used: it has fewer than two classes."
        raise InputError(" ".join([cause, *(inventory.warnings or [SHAPE])]))
    return inventory


def picks_column(grid: Grid) -> int | None:
    """Another table may have a column of that heading, for the day on which its fruit was picked."""
    for at, heading in enumerate(grid.header):
        if key_of(heading) == PICKED and {""} < {"", *map(str.lower, grid.column(at))} <= {"", *PICKS}:
            return at
    return None


def checked_grid(file: Path) -> Grid:
    """Refuse rows of the wrong shape, and undo what `pretune label` does to keep its cells from being formulas."""
    grid = read_grid(file)
    if grid.unit == "line":
        _refuse(grid, _shape_problems(grid))
    if picks_column(grid) is None:
        return grid
    return replace(grid, rows=[(line, [*map(from_spreadsheet_text, cells)]) for line, cells in grid.rows])


def _columns_of(file: Path, reading: Reading) -> Columns:
    grid = checked_grid(file)
    if not grid.rows:
        raise InputError(f"{file} has no rows. {SHAPE}")
    return Columns(with_nested_columns(grid), reading)


def _shape_problems(grid: Grid) -> _Problems:
    problems, model = {}, "the header" if grid.header else "the first row"
    for at, (_, cells) in enumerate(grid.rows):
        if len(cells) > grid.width:
            problems[at] = (
                f"it has more cells than {model}. Put quotes around text that holds the delimiter. "
                f"If they are several labels, keep one: {ONE_LABEL}"
            )
        for rest in (cell.partition("\n")[2] or cell.partition("\r")[2] for cell in cells):
            if rest and any(ending in rest.lower() for ending in ENDINGS):
                problems[at] = "a quote here is not closed, and swallows the rows below. Close it, or remove it."
    return problems


def _cell_problem(path: str, labels: tuple[str, ...]) -> str | None:
    if not path:
        return "the path is empty. Fill it in, or remove the row."
    if labels[1:]:
        return f"it has several labels, {some(labels)}. {ONE_LABEL} Keep one, or remove the row."
    if is_record(labels[0]):
        return "the label is a nested record. Export a CSV file, or add a column 'label' with the class's name alone."
    if "\n" in path or "\r" in path:
        return "the path runs over several lines. Remove the line break."
    if "\n" in labels[0] or "\r" in labels[0]:
        return "the label runs over several lines. Remove the line break."
    return None


def _located(grid: Grid, rows: dict[int, Wanted]) -> Inventory:
    root, places = locate_rows(grid, rows)
    problems: _Problems = {}
    firsts: dict[str, int] = {}
    groups: dict[str, str] = {}
    images: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for (at, row), (image, *namesakes) in zip(rows.items(), places, strict=True):
        first = firsts.setdefault(image, at)
        if namesakes:
            problems[at] = f"'{row.path}' could be {image} or {namesakes[0]}. Write its path from {root}."
        elif not is_image(image) and not lies_in(root, image):
            problems[at] = (
                f"'{image}' is not an image file, and no image in {root} has that name. Give its path with its "
                "ending, or remove the row. If another column has the paths, use --set columns.path=NAME."
            )
        elif rows[first].label != row.label:
            problems[at] = (
                f"{image} is on {grid.place(first)} too, with another label. {ONE_LABEL} Keep one of its labels."
            )
        elif rows[first].split != row.split:
            problems[at] = f"{image} is on {grid.place(first)} too, with another split. Keep one."
        elif row.group and groups.setdefault(image, row.group) != row.group:
            problems[at] = f"{image} is on an earlier row too, with another group. Keep one."
        elif first == at:
            images[row.split][row.label].append(image)
    _refuse(grid, problems)
    return Inventory(root, images, groups=groups)


def _with_unlabelled(inventory: Inventory, grid: Grid, rows: dict[int, Wanted], missing: Collection[str]) -> Inventory:
    """An image that another row labels is not unlabelled."""
    root, places = locate_rows(grid, rows)
    found = Inventory(root, {}, unlabelled=frozenset(files[0] for files in places if is_image(files[0])))
    unlabelled = found.seen_from(inventory.root).unlabelled - {image for image, _, _ in inventory.rows()}
    where = f"The rows of {grid.file} without a label ({len(rows):,}, from {grid.place(min(rows))})"
    return replace(inventory, unlabelled=unlabelled).warned(left_out_warning(where, missing))


def _with_picks(inventory: Inventory, grid: Grid, rows: dict[int, Wanted], picks: list[str]) -> Inventory:
    root, places = locate_rows(grid, rows)
    picked = {files[0]: picks[at] for at, files in zip(rows, places, strict=True) if picks[at]}
    return replace(inventory, picked=Inventory(root, {}, picked=picked).seen_from(inventory.root).picked)


def _refuse(grid: Grid, problems: _Problems) -> None:
    if problems:
        lines = [f"{grid.place(at)}: {problem}" for at, problem in problems.items()]
        raise InputError(f"{grid.file} cannot be used:{bullets(lines, 20)}")
