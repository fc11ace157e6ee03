"""The tables that lie in a data folder: which of them to use, and the one inventory that they come to."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from pretune.data.dataset import Reading
from pretune.data.files import (
    DOCUMENTS,
    ENDINGS,
    TABLES,
    children,
    holds_label_files,
    is_label_file,
    is_of_a_report,
    lies_in,
)
from pretune.data.inventory import Inventory
from pretune.data.labels import one_spelling
from pretune.data.splits import UNLABELLED, name_words, split_in
from pretune.data.tables.columns import NoGroupsError
from pretune.data.tables.grid import NoLabelsError
from pretune.data.tables.table import read_groups, read_table
from pretune.errors import InputError, some

# By the conventions of Hugging Face and Roboflow, these label the folder that they lie in.
_OWN_STEMS = ("metadata", "_classes")
_PLAIN = (*TABLES, ".txt")
_LINES_OF_A_REASON = 3
_PEEK_BYTES = 20_000
_MOST_IN_A_FOLDER = 20  # more are notes on single images


@dataclass
class Tables:
    """Those in a folder, and in the folders of its splits, its batches or its label files."""

    root: Path
    reading: Reading
    read: dict[Path, Inventory] = field(default_factory=dict)
    """Those that list images which are there, with paths from the root."""
    refused: dict[Path, InputError] = field(default_factory=dict)
    """Those that are surely meant as tables, and cannot be used."""
    passed_over: dict[Path, InputError] = field(default_factory=dict)
    """Those that cannot be used either, and may be about something else."""
    ungrouped: dict[Path, NoGroupsError] = field(default_factory=dict)
    """Those that are read, but lack the column that `columns.group` names."""

    def __post_init__(self) -> None:
        for file in _candidates(self.root):
            try:
                inventory = self._read(file)
            except InputError as error:
                is_meant = _is_own(file) or file.suffix.lower() in TABLES or _mentions_images(file)
                (self.refused if is_meant else self.passed_over)[file] = error
                continue
            firsts = [paths[0] for part in inventory.images.values() for paths in part.values()]
            if any(lies_in(inventory.root, path) for path in firsts):
                self.read[file] = inventory.seen_from(self.root)
                continue
            (self.refused if self.split_of(file) else self.passed_over)[file] = InputError(
                f"The images that {file} lists are missing, such as {firsts[0]}. Put them beside it, mend its paths, "
                "or move it away."
            )

    @property
    def errors(self) -> dict[Path, InputError]:
        return self.refused | self.passed_over

    @property
    def are_its_own(self) -> bool:
        return any(map(_is_own, [*self.read, *self.refused]))

    @property
    def speak_of_images(self) -> bool:
        return bool(self.read) or self.are_its_own or any(map(_mentions_images, self.refused))

    def reasons(self) -> dict[Path, str]:
        """Say in short why each table cannot be used. Giving it as the data shows all its faulty rows."""
        return {file: "\n".join(str(error).splitlines()[:_LINES_OF_A_REASON]) for file, error in self.errors.items()}

    def listed(self, files: list[Path]) -> str:
        return some([file.relative_to(self.root).as_posix() for file in files])

    def chosen(self) -> list[Path]:
        """Those with the conventional names, or else those of the splits, or else all that can be read.

        A plain table beside the images comes before a tool's export, from which it was often made.
        """
        every = sorted([*self.read, *self.refused])
        plain = [file for file in every if file.suffix.lower() in _PLAIN and not self.lies_apart(file)]
        among = plain if self.read.keys() & plain else every
        of_splits = [file for file in among if self.split_of(file)]
        readable = [file for file in among if file in self.read]
        if self.read.keys() & of_splits:
            of_splits += self._for_training(readable, of_splits)
        return [*filter(_is_own, every)] or (of_splits if self.read.keys() & of_splits else readable) or every

    def split_of(self, file: Path) -> str | None:
        hints = (split_in(name)[0] for name in (*file.parent.relative_to(self.root).parts, file.stem))
        split = next(filter(None, hints), None)
        return "test" if split == UNLABELLED else split

    def lies_apart(self, file: Path) -> bool:
        return file.parent != self.root and holds_label_files(file.parent.name)

    def _for_training(self, readable: list[Path], of_splits: list[Path]) -> list[Path]:
        """Where nothing is named for training, a table of other images is for that, as `trainval.txt` is."""
        of_folders = (split_in(name)[0] for name in children(self.root)[0])
        if "train" in (*map(self.split_of, of_splits), *of_folders):
            return []
        images = {file: {image for image, _, _ in self.read[file].rows()} for file in readable}
        held_out = {image for file in of_splits for image in images.get(file, ())}
        return [file for file in readable if held_out.isdisjoint(images[file])]

    def _read(self, file: Path) -> Inventory:
        """The column of groups has no say in which tables give the labels."""
        try:
            return read_table(file, self.reading, self.split_of(file))
        except NoGroupsError as error:
            self.ungrouped[file] = error
            return read_table(file, replace(self.reading, group=None), self.split_of(file))


def _candidates(root: Path) -> list[Path]:
    found = []
    for folder in (root, *(root / name for name in children(root)[0])):
        files = [folder / name for name in children(folder)[1] if name.lower().endswith((*_PLAIN, *DOCUMENTS))]
        files = [file for file in files if is_label_file(file.name) and "submission" not in name_words(file.stem)]
        is_for_tables = folder == root or split_in(folder.name)[0] or holds_label_files(folder.name)
        for endings in (_PLAIN, DOCUMENTS):
            alike = [file for file in files if file.suffix.lower() in endings]
            found += alike if is_for_tables and len(alike) <= _MOST_IN_A_FOLDER else [*filter(_is_own, alike)]
    return [file for file in found if not is_of_a_report(file)]


def _is_own(file: Path) -> bool:
    return file.stem.lower() in _OWN_STEMS and file.suffix.lower() in TABLES


def _mentions_images(file: Path) -> bool:
    with suppress(OSError), file.open("rb") as opened:
        top = opened.read(_PEEK_BYTES).replace(b"\0", b"").lower()
        return sum(top.count(ending.encode()) for ending in ENDINGS) > 1
    return False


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
        picked={image: how for each in used.values() for image, how in each.picked.items()},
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
