"""What lies in a data folder and was not used: label files, and images that no table lists."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from posixpath import join

from pretune.data.files import children, is_image
from pretune.data.inventory import Inventory
from pretune.data.label_files import DOCUMENTS, SPREADSHEETS, TABLES, is_label_file, is_of_a_report
from pretune.data.masks import masks_among, masks_note
from pretune.data.split_names import name_words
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
