"""A folder as data. Its labels may be in the names of its folders, or in tables that lie in it."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from pretune.data.classes import is_code, plain
from pretune.data.folders import are_containers, read_folders, unwrapped
from pretune.data.inventory import Inventory
from pretune.data.reading import Reading
from pretune.data.tables.beside import Tables
from pretune.data.tables.grid import SHAPE, NoLabelsError
from pretune.data.tables.merging import merged, with_groups
from pretune.data.tables.table import require_classes
from pretune.data.unused import Survey
from pretune.errors import InputError, some


@dataclass(frozen=True)
class _Outcome:
    """The reading that has won."""

    inventory: Inventory
    known: list[Path] = field(default_factory=list)
    """The tables that it uses, or that its warnings or notes name."""
    is_of_tables: bool = False


def list_folder(given: Path, reading: Reading) -> Inventory:
    root = unwrapped(given)
    if not (reading.layout == "auto" or reading.wants_table):
        return _as_told(given, root, reading)
    tables = _tables_in(given, root, reading)
    outcome = _decided(given, root, tables)
    inventory, known, survey = outcome.inventory, outcome.known, Survey(given)
    if outcome.is_of_tables:
        return survey.with_unlisted(inventory.warned(*survey.file_warnings(_reasons(tables, inventory), known)))
    inventory, of_groups = with_groups(inventory, tables)
    known = [*known, *(file for file in of_groups if isinstance(tables.errors.get(file), NoLabelsError))]
    return inventory.warned(*survey.file_warnings(_reasons(tables, inventory), known))


def _tables_in(given: Path, root: Path, reading: Reading) -> Tables:
    """They lie beside the folders that wrap the data, or inside them."""
    tables = Tables(given, reading)
    if root == given or tables.speak_of_images:
        return tables
    inner = Tables(root, reading)
    inner.passed_over |= {file: error for file, error in tables.errors.items() if file not in inner.read}
    return inner if inner.read or inner.refused or not tables.refused else tables


def _as_told(given: Path, root: Path, reading: Reading) -> Inventory:
    """The user has chosen the folders, so a label file beside them is no problem."""
    folders = read_folders(root, reading)
    if reading.group:
        folders, _ = with_groups(folders, _tables_in(given, root, reading))
    if unread := Survey(given).label_files:
        return folders.noted(f"Under layout={reading.layout}, no labels are read from {some(unread)}.")
    return folders


def _decided(given: Path, root: Path, tables: Tables) -> _Outcome:
    reading, has_tables = tables.reading, bool(tables.read or tables.refused)
    if reading.wants_table and has_tables:
        return _of_tables(tables)
    if reading.layout == "table":
        raise _with_files(f"{given} holds no table of its images. Add one, or remove layout. {SHAPE}", given, tables)
    try:
        folders = read_folders(root, reading)
    except InputError as error:
        if tables.speak_of_images or any(not tables.lies_apart(file) for file in tables.refused):
            return _of_tables(tables)
        raise _with_files(str(error), given, tables) from error
    if not tables.read:
        return _Outcome(folders)
    try:
        table, used = merged(tables)
    except InputError as error:
        names = tables.listed(tables.chosen())
        return _Outcome(folders.warned(f"The folders give the classes. Not read: {names}. {error}"), tables.chosen())
    return _either(folders, table, tables, tables.listed(used))


def _with_files(cause: str, given: Path, tables: Tables) -> InputError:
    """The labels that the user means are probably in one of the files that could not be read."""
    return InputError("\n".join([cause, *Survey(given).file_warnings(tables.reasons())]))


def _reasons(tables: Tables, inventory: Inventory) -> dict[Path, str]:
    """Say why each table that was opened is not used, in case it is not."""
    reasons = tables.reasons()
    if unchosen := tables.read.keys() - tables.chosen():
        listed = {image for image, _, _ in inventory.seen_from(tables.root).rows()}
        for file in unchosen:
            if any(image not in listed for image, _, _ in tables.read[file].rows()):
                reasons[file] = (
                    "It lists other images. To use them, put all the rows in one table with a split column, and give "
                    "that as the data."
                )
            else:
                reasons[file] = (
                    f"Its images are in {tables.listed(tables.chosen())} too. To use it, give it as the data."
                )
    return reasons


def _of_tables(tables: Tables) -> _Outcome:
    """A split that has no table keeps its class folders."""
    inventory, used = merged(tables)
    for file in used:
        if file in tables.ungrouped:
            raise tables.ungrouped[file]
    with suppress(InputError):
        folders = read_folders(tables.root, replace(tables.reading, layout="splits"))
        listed = {image for image, _, _ in inventory.rows()} | inventory.unlabelled
        covered = {split for image, _, split in folders.rows() if image in listed}
        kept = {split: part for split, part in folders.images.items() if split not in covered}
        if all(part.keys() & inventory.classes for part in kept.values()):
            inventory = replace(inventory, images={**kept, **inventory.images})
    return _Outcome(require_classes(inventory, tables.root), tables.chosen(), is_of_tables=True)


def _either(folders: Inventory, table: Inventory, tables: Tables, names: str) -> _Outcome:
    """Decide between class folders and tables that can both be read."""
    by_folder = {image: (label, split) for image, label, split in folders.seen_from(tables.root).rows()}
    shared = [(by_folder[image], label, split) for image, label, split in table.rows() if image in by_folder]
    pairs = {(folder, label) for (folder, _), label, _ in shared}
    same_groups = len(pairs) == len({folder for folder, _ in pairs}) == len({label for _, label in pairs})
    renames = any(plain(folder) != plain(label) and not is_code(label) for folder, label in pairs)
    resplits = len(table.images) > 1 and any(own != split for (_, own), _, split in shared)
    resplits |= bool(table.images.keys() - {split for _, split in by_folder.values()} - {"train"})
    overlaps = bool({*map(plain, folders.classes)} & {*map(plain, table.classes)})
    by_table = f"For the labels and splits of {names}, use --set layout=table."

    def folders_despite(warning: str) -> _Outcome:
        return _Outcome(folders.warned(warning), tables.chosen())

    if not shared:
        return _of_tables(tables) if tables.are_its_own else folders_despite(f"A table is not read. {by_table}")
    if same_groups and not (renames or resplits):
        if len(shared) == len(by_folder):
            return _Outcome(folders.noted(f"The folders give the classes, as does {names}."), tables.chosen())
        share = f"{len(shared):,} of their {len(by_folder):,} images"
        return folders_despite(f"The folders give the classes, though a table labels only {share}. {by_table}")
    layout = "splits" if len(folders.images) > 1 else "classes"
    both = (
        f"In {tables.root}, the folders give the classes {some(folders.classes)}, but a table labels those images "
        f"otherwise, as {some(table.classes)}. {by_table} For the folders', use --set layout={layout}."
    )
    only_resplits = same_groups and not renames
    are_classes = not are_containers(folders.classes)
    if tables.are_its_own and only_resplits:
        words = {label: folder for folder, label in pairs if is_code(label) and not is_code(folder)}
        outcome = _of_tables(tables)
        return replace(outcome, inventory=replace(outcome.inventory, words={**words, **table.words}))
    if table.is_guess and are_classes and not only_resplits:
        return folders_despite(f"{both} The folders' are used.")
    if not tables.are_its_own and (same_groups or overlaps):
        differing = "splits" if only_resplits else "labels"
        return folders_despite(f"The folders give the classes, though a table has other {differing}. {by_table}")
    if overlaps or (are_classes and not tables.are_its_own):
        raise InputError(both)
    outcome = _of_tables(tables)
    if are_classes or (table.is_guess and not tables.are_its_own):
        return replace(outcome, inventory=outcome.inventory.warned(f"{both} The table's are used."))
    note = f"The folders {some(folders.classes)} are no classes. If they are, use --set layout={layout}."
    return replace(outcome, inventory=outcome.inventory.noted(note))
