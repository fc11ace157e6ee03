"""One table's images, each with its label and split, or else all that is wrong with its rows."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from pretune.data.files import ENDINGS, is_image, lies_in, written_path
from pretune.data.inventory import Inventory
from pretune.data.reading import Reading
from pretune.data.split_names import split_in
from pretune.data.tables.columns import Columns
from pretune.data.tables.grid import SHAPE, Grid, read_grid
from pretune.data.tables.labels import ONE_LABEL, is_record, named_column, take_labels
from pretune.data.tables.places import Wanted, locate
from pretune.data.tables.splits import SPLIT_CELLS, by_folders, split_problem, take_splits
from pretune.errors import InputError, bullets, some

_Problems = dict[int, str]
"""By line."""


def read_table(file: Path, reading: Reading, own_split: str | None = None) -> Inventory:
    """The rows of a table without splits all belong to its `own_split`, or else to the splits' folders."""
    grid = read_grid(file)
    if not grid.rows:
        raise InputError(f"{file} has no rows. {SHAPE}")
    _refuse(file, _shape_problems(grid))
    columns = Columns(grid)
    paths = columns.take_paths(reading.path)
    named = named_column(columns, reading.label)
    splits = take_splits(columns, reading.split, named) or []
    labels = take_labels(columns, named, is_given=bool(reading.label))
    asks_folders = not (any(splits) or reading.split or split_in(file.stem)[0] or own_split)
    if not any(splits):
        splits = [own_split or "train"] * len(paths)

    problems: _Problems = {}
    rows: dict[int, Wanted] = {}
    for (line, _), path, own, split in zip(grid.rows, paths, labels.of_rows, splits, strict=True):
        if problem := _cell_problem(path, own) or split_problem(split):
            problems[line] = problem
        else:
            rows[line] = Wanted(written_path(path), own[0], SPLIT_CELLS[split.lower()])
    _refuse(file, problems)
    inventory = _located(file, rows)
    if asks_folders and (images := by_folders(inventory.images["train"])):
        inventory = replace(inventory, images=images)
        columns.notes.append("The splits are the folders that the images lie in. columns.split=none ignores them.")
    return replace(
        inventory, words=labels.words, warnings=columns.warnings, notes=columns.notes, is_guess=named is None
    )


def require_classes(inventory: Inventory, file: Path) -> Inventory:
    if len(inventory.classes) < 2:
        raise InputError(f"{file} cannot be used: it has fewer than two classes. {SHAPE}")
    return inventory


def _shape_problems(grid: Grid) -> _Problems:
    problems, model = {}, "the header" if grid.header else "the first row"
    for line, cells in grid.rows:
        if len(cells) > grid.width:
            problems[line] = (
                f"it has more cells than {model}. Put quotes around text that holds the delimiter. "
                f"If they are several labels, keep one: {ONE_LABEL}"
            )
        for rest in (cell.partition("\n")[2] or cell.partition("\r")[2] for cell in cells):
            if rest and any(ending in rest.lower() for ending in ENDINGS):
                problems[line] = "a quote here is not closed, and swallows the rows below. Close it, or remove it."
    return problems


def _cell_problem(path: str, labels: tuple[str, ...]) -> str | None:
    if not path or not labels:
        return f"the {'label' if path else 'path'} is empty. Fill it in, or remove the row."
    if labels[1:]:
        return f"it has several labels, {some(labels)}. {ONE_LABEL} Keep one, or remove the row."
    if is_record(labels[0]):
        return "the label is a nested record. Export a CSV file, or add a column 'label' with the class's name alone."
    if "\n" in path or "\r" in path:
        return "the path runs over several lines. Remove the line break."
    if "\n" in labels[0] or "\r" in labels[0]:
        return "the label runs over several lines. Remove the line break."
    return None


def _located(file: Path, rows: dict[int, Wanted]) -> Inventory:
    root, places = locate(file, [*rows.values()])
    problems: _Problems = {}
    first_lines: dict[str, int] = {}
    images: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for (line, row), (image, *namesakes) in zip(rows.items(), places, strict=True):
        first = first_lines.setdefault(image, line)
        if namesakes:
            problems[line] = f"'{row.path}' could be {image} or {namesakes[0]}. Write its path from {root}."
        elif not is_image(image) and not lies_in(root, image):
            problems[line] = (
                f"'{image}' is not an image file, and no image in {root} has that name. Give its path with its "
                "ending, or remove the row. If another column has the paths, use --set columns.path=NAME."
            )
        elif rows[first].label != row.label:
            problems[line] = f"{image} is on line {first} too, with another label. {ONE_LABEL} Keep one of its labels."
        elif rows[first].split != row.split:
            problems[line] = f"{image} is on line {first} too, with another split. Keep one."
        elif first == line:
            images[row.split][row.label].append(image)
    _refuse(file, problems)
    return Inventory(root, images)


def _refuse(file: Path, problems: _Problems) -> None:
    if problems:
        unit = "record" if file.suffix.lower() == ".json" else "line"
        lines = [f"{unit} {line}: {problem}" for line, problem in problems.items()]
        raise InputError(f"{file} cannot be used:{bullets(lines, 20)}")
