"""The tables that lie in a data folder, read as one inventory."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from pretune.data.files import ENDINGS, children, lies_in
from pretune.data.inventory import Inventory
from pretune.data.reading import Reading
from pretune.data.split_names import UNLABELLED, name_words, split_in
from pretune.data.tables.grid import JSON_LINES, NoLabelsError
from pretune.data.tables.table import read_table
from pretune.errors import InputError, some

_SURELY_TABLES = (".csv", ".tsv", *JSON_LINES)
# By the conventions of Hugging Face and Roboflow, these label the folder that they lie in.
_OWN_STEMS = ("metadata", "_classes")
_PEEK_BYTES = 20_000
_MOST_IN_A_FOLDER = 20  # more are notes on single images


@dataclass
class Tables:
    """Those in a folder, and in the folders of its splits or batches, that list images which are there."""

    root: Path
    reading: Reading
    read: dict[Path, Inventory] = field(default_factory=dict)
    refused: dict[Path, InputError] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for file in _candidates(self.root):
            try:
                inventory = read_table(file, self.reading, self._split_of(file))
            except InputError as error:
                if _is_own(file) or file.suffix.lower() in _SURELY_TABLES or _mentions_images(file):
                    self.refused[file] = error
                continue
            if any(lies_in(inventory.root, paths[0]) for part in inventory.images.values() for paths in part.values()):
                self.read[file] = inventory
            elif self._split_of(file):
                self.refused[file] = InputError(f"The images that {file} lists are missing. Add them, or move it away.")

    @property
    def are_its_own(self) -> bool:
        return any(map(_is_own, [*self.read, *self.refused]))

    @property
    def speak_of_images(self) -> bool:
        return bool(self.read) or self.are_its_own or any(map(_mentions_images, self.refused))

    @property
    def names(self) -> str:
        return self._listed(self._chosen())

    def merged(self) -> Inventory:
        """Raise the cause if they cannot be used."""
        chosen, warnings, notes, words = self._chosen(), list[str](), list[str](), dict[str, str]()
        images: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        said: dict[str, tuple[Path, str, str]] = {}
        used: list[Path] = []
        trained = {label for file in chosen if file in self.read for label in self.read[file].images.get("train", ())}
        for file in chosen:
            if error := self.refused.get(file):
                if not (isinstance(error, NoLabelsError) and self._split_of(file) == "test" and self.read):
                    raise error
                warnings.append(f"{file.relative_to(self.root)} has no labels, so its images are ignored.")
                continue
            inventory = self.read[file]
            if len(trained) > 1 and self._split_of(file) == "test" and len(trained & {*inventory.classes}) < 2:
                warnings.append(
                    f"{file.relative_to(self.root)} is ignored, since its labels look like placeholders: "
                    f"{some(inventory.classes)}. If they are real, put all the rows in one table with a split column."
                )
                continue
            used.append(file)
            if trained and (strangers := [name for name in inventory.classes if name not in trained]):
                warnings.append(f"These classes in {file.name} have no training images: {some(strangers)}.")
            for image, label, split in inventory.rows(self.root):
                first, *earlier = said.setdefault(image, (file, label, split))
                if earlier != [label, split]:
                    raise InputError(f"{first} and {file} differ on {image}. Give the one that you mean as the data.")
                if first == file:
                    images[split][label].append(image)
            warnings += inventory.warnings
            notes += inventory.notes
            words |= inventory.words
        for file in sorted(self.read.keys() - chosen):
            if any(image not in said for image, _, _ in self.read[file].rows(self.root)):
                warnings.append(
                    f"{file.relative_to(self.root)} lists other images, and is not read. To use them, put all the "
                    "rows in one table with a split column, and give that as the data."
                )
        notes.insert(0, f"The labels are read from {self._listed(used)}.")
        is_guess = all(self.read[file].is_guess for file in used)
        return Inventory(self.root, images, [*dict.fromkeys(warnings)], [*dict.fromkeys(notes)], words, is_guess)

    def _listed(self, files: list[Path]) -> str:
        return some([file.relative_to(self.root).as_posix() for file in files])

    def _chosen(self) -> list[Path]:
        """Those with the conventional names, or else those of the splits, or else all that can be read."""
        every = sorted([*self.read, *self.refused])
        of_splits = [file for file in every if self._split_of(file)]
        return [*filter(_is_own, every)] or (of_splits if self.read.keys() & of_splits else [*self.read]) or every

    def _split_of(self, file: Path) -> str | None:
        hints = (split_in(name)[0] for name in (*file.parent.relative_to(self.root).parts, file.stem))
        split = next(filter(None, hints), None)
        return "test" if split == UNLABELLED else split


def _candidates(root: Path) -> list[Path]:
    found = []
    for folder in (root, *(root / name for name in children(root)[0])):
        files = [folder / name for name in children(folder)[1] if name.lower().endswith((*_SURELY_TABLES, ".txt"))]
        files = [file for file in files if "submission" not in name_words(file.stem)]
        is_for_tables = folder == root or split_in(folder.name)[0]
        found += files if is_for_tables and len(files) <= _MOST_IN_A_FOLDER else [*filter(_is_own, files)]
    return found


def _is_own(file: Path) -> bool:
    return file.stem.lower() in _OWN_STEMS and file.suffix.lower() != ".txt"


def _mentions_images(file: Path) -> bool:
    with suppress(OSError), file.open("rb") as opened:
        top = opened.read(_PEEK_BYTES).replace(b"\0", b"").lower()
        return sum(top.count(ending.encode()) for ending in ENDINGS) > 1
    return False
