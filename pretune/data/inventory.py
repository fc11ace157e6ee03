"""What a reading of some folders or tables has found."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from posixpath import join, normpath

from pretune.data.cut import with_cut
from pretune.data.dataset import SPLITS, Dataset, Example


@dataclass(frozen=True)
class Inventory:
    """The images that some folders or tables give, before any split is cut."""

    root: Path
    images: Mapping[str, Mapping[str, list[str]]]
    """Paths from the root, by split and then by class."""
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    words: Mapping[str, str] = field(default_factory=dict)
    is_guess: bool = False
    """Whether the labels are from a column that neither a heading nor a setting calls the label."""
    groups: Mapping[str, str] = field(default_factory=dict)
    """What the column `columns.group` says of each image, by path."""

    @property
    def classes(self) -> list[str]:
        names = sorted({name for part in self.images.values() for name in part})
        return sorted(names, key=int) if all(name.isdecimal() for name in names) else names

    def rows(self, above: Path) -> Iterator[tuple[str, str, str]]:
        """Yield each image's path from a folder at or above the root, its class and its split."""
        prefix = self.root.relative_to(above).as_posix()
        for split, part in self.images.items():
            for name, paths in part.items():
                yield from ((normpath(join(prefix, path)), name, split) for path in paths)

    def dataset(self) -> Dataset:
        """Number the classes, and cut any split that is missing from `train`."""
        classes = self.classes
        train, val, test = (
            [
                Example(path, label, self.root, self.groups.get(path))
                for label, name in enumerate(classes)
                for path in sorted(self.images.get(split, {}).get(name, ()))
            ]
            for split in SPLITS
        )
        given = Dataset(classes, train, val, test, warnings=self.warnings, notes=self.notes, words=self.words)
        return with_cut(given, [split for split in SPLITS[1:] if not self.images.get(split)])
