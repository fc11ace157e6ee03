"""A folder as data. Its labels may be in the names of its folders, or in tables that lie in it."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from posixpath import join

from pretune.data.classes import is_code, plain
from pretune.data.dataset import Reading
from pretune.data.files import DOCUMENTS, SPREADSHEETS, TABLES, children, is_image, is_label_file, is_of_a_report
from pretune.data.folders import are_containers, read_folders, unwrapped
from pretune.data.inventory import Inventory
from pretune.data.masks import masks_among, masks_note
from pretune.data.splits import name_words
from pretune.data.tables.beside import Tables, merged, with_groups
from pretune.data.tables.grid import SHAPE, NoLabelsError
from pretune.data.tables.table import require_classes
from pretune.errors import InputError, some

_MOST_ALIKE = 5  # in one folder and with one ending
_MOST_EXPLAINED = 10


@dataclass
class Survey:
    """The label files and the images under a folder, by their paths from it."""

    root: Path
    label_files: list[str] = field(default_factory=list)
    images: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._entered = {*self.root.resolve().parents}
        self._enter("")

    def _enter(self, prefix: str) -> None:
        real = (self.root / prefix).resolve()
        if real in self._entered:  # a link has led back
            return
        self._entered.add(real)
        with suppress(InputError):  # a folder without permission holds nothing that could have been used
            folders, files = children(self.root / prefix)
            self.images += [prefix + name for name in files if is_image(name)]
            if prefix and "search.json" in files and "baselines" in folders:  # a search that was started in there
                return
            self.label_files += [prefix + name for name in files if is_label_file(name)]
            for name in folders:
                self._enter(f"{prefix}{name}/")

    def file_warnings(self, reasons: Mapping[Path, str], known: Collection[Path] = ()) -> list[str]:
        """Name each label file, unless it is `known` to the user as used or as ignored."""
        alike = defaultdict[tuple[Path, str], list[str]](list)
        for name in self.label_files:
            if (file := self.root / name) not in known:
                alike[file.parent, file.suffix.lower()].append(name)
        single = [name for names in alike.values() if len(names) <= _MOST_ALIKE for name in names]
        single.sort(key=lambda name: name.count("/"))
        warnings = [
            f"{name} is not read. {reasons.get(self.root / name) or _reason(self.root / name)}"
            for name in single[:_MOST_EXPLAINED]
        ]
        many = [name for names in alike.values() if len(names) > _MOST_ALIKE for name in names]
        if others := [*single[_MOST_EXPLAINED:], *many]:
            warnings.append(
                f"These files are not read: {some(others, 10)}. If one has the labels, give it as the data. If they "
                "label one image each, put the paths and the labels in one table."
            )
        return warnings

    def with_unlisted(self, inventory: Inventory) -> Inventory:
        """Count the images that no table has a row for as unlabelled."""
        unlisted = self._unlisted(inventory)
        masks = masks_among(self.root, self.images) & unlisted if unlisted else set()
        if masks and masks_note(masks) not in inventory.notes:
            inventory = inventory.noted(masks_note(masks))
        if not (unlisted := unlisted - masks):
            return inventory
        counts = Counter(image.rpartition("/")[0] or "the top folder" for image in sorted(unlisted))
        places = some([f"{folder} ({count:,})" for folder, count in counts.items()], 10)
        found = Inventory(self.root, {}, unlabelled=frozenset(unlisted)).seen_from(inventory.root)
        return replace(inventory, unlabelled=inventory.unlabelled | found.unlabelled).warned(
            f"Images that no table labels, such as {min(unlisted)}, are left out as unlabelled. They are in {places}."
        )

    def _unlisted(self, inventory: Inventory) -> set[str]:
        seen = inventory.seen_from(self.root)
        listed = {image for image, _, _ in seen.rows()} | seen.unlabelled
        unlisted = {*self.images} - listed
        if not unlisted:
            return unlisted
        place = _placing(self.root)
        places = {*map(place, listed)}
        return {image for image in unlisted if place(image) not in places}


def _placing(root: Path) -> Callable[[str], str]:
    """Return a function that tells where an image really lies, whether its path is absolute or goes through links."""
    real_folder = cache(lambda folder: (root / folder).resolve().as_posix())

    def place(image: str) -> str:
        folder, _, name = image.rpartition("/")
        return join(real_folder(folder), name)

    return place


def _reason(file: Path) -> str:
    """Say why a file was not even tried."""
    name = file.name
    if is_of_a_report(file):
        return "It is a table of pretune's report."
    if name.lower().endswith(SPREADSHEETS):
        return "It is a spreadsheet. If it has the labels, save it as 'CSV UTF-8'."
    if not name.lower().endswith((*TABLES, ".txt", *DOCUMENTS)):
        return "pretune does not know its format. If it has the labels, save them with the paths as CSV."
    if "submission" in name_words(name):
        return "It is a form for a competition's answers."
    return "No table is looked for there. If it has the labels, give it as the data."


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
