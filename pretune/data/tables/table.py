"""One table's images, each with its label, split and group, or else all that is wrong with its rows."""

import os
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from pretune.data.files import ENDINGS, is_image, lies_in, written_path
from pretune.data.inventory import Inventory
from pretune.data.masks import without_masks
from pretune.data.reading import Reading
from pretune.data.split_names import split_in
from pretune.data.tables.columns import Columns
from pretune.data.tables.folder_columns import locate_rows
from pretune.data.tables.grid import SHAPE, Grid, read_grid
from pretune.data.tables.groups import group_notes, take_groups
from pretune.data.tables.label_column import named_column
from pretune.data.tables.labels import ONE_LABEL, take_labels
from pretune.data.tables.nested import is_record, with_nested_columns
from pretune.data.tables.places import Wanted
from pretune.data.tables.splits import SPLIT_CELLS, by_folders, split_problem, take_splits
from pretune.data.unlabelled import left_out_warning
from pretune.errors import InputError, bullets, some

_Problems = dict[int, str]
"""By the row's index."""


def read_table(file: Path, reading: Reading, own_split: str | None = None) -> Inventory:
    """The rows of a table without splits all belong to its `own_split`, or else to the splits' folders."""
    columns = _columns_of(file, reading)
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


def _columns_of(file: Path, reading: Reading) -> Columns:
    grid = read_grid(file)
    if not grid.rows:
        raise InputError(f"{file} has no rows. {SHAPE}")
    if grid.unit == "line":
        _refuse(grid, _shape_problems(grid))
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


def _refuse(grid: Grid, problems: _Problems) -> None:
    if problems:
        lines = [f"{grid.place(at)}: {problem}" for at, problem in problems.items()]
        raise InputError(f"{grid.file} cannot be used:{bullets(lines, 20)}")
