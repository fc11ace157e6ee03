"""Several tables as one inventory."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pretune.data.inventory import Inventory
from pretune.data.tables.beside import Tables
from pretune.data.tables.grid import NoLabelsError
from pretune.data.tables.table import read_groups
from pretune.data.whole_numbers import one_spelling
from pretune.errors import InputError, some


def merged(tables: Tables) -> tuple[Inventory, list[Path]]:
    """Return what the chosen tables say, and which of them it is from. Raise the cause if they cannot be used."""
    chosen = tables.chosen()
    classes = {name for file in chosen if file in tables.read for name in tables.read[file].classes}
    spelt = one_spelling(classes, tables.reading)
    read = {file: tables.read[file].renamed(spelt) for file in chosen if file in tables.read}
    trained = {label for inventory in read.values() for label in inventory.images.get("train", ())}
    warnings, used = list[str](), dict[Path, Inventory]()
    for file in chosen:
        name, is_for_testing = file.relative_to(tables.root), tables.split_of(file) == "test"
        if error := tables.refused.get(file):
            if not (isinstance(error, NoLabelsError) and is_for_testing and tables.read):
                raise error
            warnings.append(f"{name} has no labels, so its images are ignored.")
        elif len(trained) > 1 and is_for_testing and len(trained & {*read[file].classes}) < 2:
            warnings.append(
                f"{name} is ignored, since its labels look like placeholders: {some(read[file].classes)}. "
                "If they are real, put all the rows in one table with a split column."
            )
        else:
            used[file] = read[file]
            if trained and (strangers := [label for label in read[file].classes if label not in trained]):
                warnings.append(f"These classes in {file.name} have no training images: {some(strangers)}.")
            warnings += read[file].warnings
    notes = [
        f"The labels are read from {tables.listed([*used])}.",
        *(text for each in used.values() for text in each.notes),
    ]
    inventory = replace(_joined(tables.root, used), warnings=[*dict.fromkeys(warnings)], notes=[*dict.fromkeys(notes)])
    return inventory, [*used]


def with_groups(folders: Inventory, tables: Tables) -> tuple[Inventory, list[Path]]:
    """Give the images of class folders the groups that tables list for them, and return those tables too."""
    if not tables.reading.group:
        return folders.noted(*_group_notes(tables)), []
    found = {file: each.seen_from(folders.root) for file, each in tables.read.items() if file not in tables.ungrouped}
    errors: list[InputError] = [*tables.ungrouped.values()]
    for file in sorted(tables.refused.keys() - tables.ungrouped.keys()):
        try:
            found[file] = read_groups(file, tables.reading).seen_from(folders.root)
        except InputError as error:  # if others give groups, this table and its images are named in warnings
            errors.insert(0, error)
    if errors and not found:
        raise errors[0]
    return replace(folders, groups=_groups(found)), [*found]


def _group_notes(tables: Tables) -> list[str]:
    notes = []
    for file in sorted([*tables.read, *tables.refused]):
        with suppress(InputError):  # the table is named with its error anyway
            notes += read_groups(file, tables.reading).notes
    return notes[:1]


def _joined(root: Path, used: dict[Path, Inventory]) -> Inventory:
    images: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    said: dict[str, tuple[Path, str, str]] = {}
    for file, inventory in used.items():
        for image, label, split in inventory.rows():
            first, *earlier = said.setdefault(image, (file, label, split))
            if earlier != [label, split]:
                raise _difference(first, file, image)
            if first == file:
                images[split][label].append(image)
    return Inventory(
        root,
        images,
        words={label: word for inventory in used.values() for label, word in inventory.words.items()},
        is_guess=all(inventory.is_guess for inventory in used.values()),
        groups=_groups(used),
        unlabelled=frozenset(image for each in used.values() for image in each.unlabelled if image not in said),
    )


def _groups(used: dict[Path, Inventory]) -> dict[str, str]:
    said: dict[str, tuple[Path, str]] = {}
    for file, inventory in used.items():
        for image, group in inventory.groups.items():
            first, earlier = said.setdefault(image, (file, group))
            if earlier != group:
                raise _difference(first, file, f"the group of {image}")
    return {image: group for image, (_, group) in said.items()}


def _difference(first: Path, second: Path, subject: str) -> InputError:
    return InputError(f"{first} and {second} differ on {subject}. Give the one that you mean as the data.")
