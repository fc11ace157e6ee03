"""A folder as data. Its labels may be in the names of its folders, or in tables that lie in it."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pretune.data.classes import is_code, plain
from pretune.data.folders import are_containers, read_folders, unwrapped
from pretune.data.inventory import Inventory
from pretune.data.reading import Reading
from pretune.data.tables.beside import Tables
from pretune.data.tables.grid import SHAPE
from pretune.data.tables.table import require_classes
from pretune.errors import InputError, some


def list_folder(given: Path, reading: Reading) -> Inventory:
    root = unwrapped(given)
    if reading.layout not in ("auto", "table"):
        return read_folders(root, reading.layout)
    tables = Tables(given, reading)
    if root != given and not tables.speak_of_images:
        inner = Tables(root, reading)
        tables = inner if inner.read or inner.refused else tables
    if not (tables.read or tables.refused):
        if reading.layout == "table":
            raise InputError(f"{given} holds no table of its images. Add one, or remove layout. {SHAPE}")
        return read_folders(root)
    if reading.wants_table:
        return _of_tables(tables)
    try:
        folders = read_folders(root)
    except InputError:
        return _of_tables(tables)
    try:
        table = tables.merged()
    except InputError as error:
        warning = f"The folders give the classes. Not read: {tables.names}. {error}"
        return _warned(folders, warning) if tables.speak_of_images else folders
    return _either(folders, table, tables)


def _of_tables(tables: Tables) -> Inventory:
    """A split that has no table keeps its class folders."""
    inventory = tables.merged()
    with suppress(InputError):
        folders = read_folders(tables.root, "splits")
        listed = {image for image, _, _ in inventory.rows(tables.root)}
        covered = {split for image, _, split in folders.rows(tables.root) if image in listed}
        kept = {split: part for split, part in folders.images.items() if split not in covered}
        if all(part.keys() & inventory.classes for part in kept.values()):
            inventory = replace(inventory, images={**kept, **inventory.images})
    return require_classes(inventory, tables.root)


def _either(folders: Inventory, table: Inventory, tables: Tables) -> Inventory:
    by_folder = {image: (label, split) for image, label, split in folders.rows(tables.root)}
    shared = [(by_folder[image], label, split) for image, label, split in table.rows(tables.root) if image in by_folder]
    pairs = {(folder, label) for (folder, _), label, _ in shared}
    same_groups = len(pairs) == len({folder for folder, _ in pairs}) == len({label for _, label in pairs})
    renames = any(plain(folder) != plain(label) and not is_code(label) for folder, label in pairs)
    resplits = len(table.images) > 1 and any(own != split for (_, own), _, split in shared)
    resplits |= bool(table.images.keys() - {split for _, split in by_folder.values()} - {"train"})
    overlaps = bool({*map(plain, folders.classes)} & {*map(plain, table.classes)})
    by_table = f"For the labels and splits of {tables.names}, use --set layout=table."
    if not shared:
        return _of_tables(tables) if tables.are_its_own else _warned(folders, f"A table is not read. {by_table}")
    if same_groups and not (renames or resplits):
        return folders
    layout = "splits" if len(folders.images) > 1 else "classes"
    both = (
        f"In {tables.root}, the folders give the classes {some(folders.classes)}, but a table labels those images "
        f"otherwise, as {some(table.classes)}. {by_table} For the folders', use --set layout={layout}."
    )
    only_resplits = same_groups and not renames
    are_classes = not are_containers(folders.classes)
    if tables.are_its_own and only_resplits:
        names = {label: folder for folder, label in pairs if is_code(label) and not is_code(folder)}
        return replace(_of_tables(tables), words={**names, **table.words})
    if table.is_guess and are_classes and not only_resplits:
        return _warned(folders, f"{both} The folders' are used.")
    if tables.are_its_own and not overlaps:
        return _warned(_of_tables(tables), f"{both} The table's are used.") if are_classes else _of_tables(tables)
    if not tables.are_its_own and (same_groups or overlaps):
        differing = "splits" if only_resplits else "labels"
        return _warned(folders, f"The folders give the classes, though a table has other {differing}. {by_table}")
    raise InputError(both)


def _warned(inventory: Inventory, warning: str) -> Inventory:
    return replace(inventory, warnings=[*inventory.warnings, warning])
