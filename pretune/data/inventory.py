"""What a reading of some folders or tables has found."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from posixpath import join, normpath
from typing import Self

from pretune.data.dataset import SPLITS, Dataset, Example
from pretune.data.draw import with_cut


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
    unlabelled: frozenset[str] = frozenset()
    """The paths of the images that are left out for want of a label."""
    picked: Mapping[str, str] = field(default_factory=dict)
    """As in `Dataset`."""

    @property
    def classes(self) -> list[str]:
        names = sorted({name for part in self.images.values() for name in part})
        return sorted(names, key=int) if all(name.isdecimal() for name in names) else names

    def rows(self) -> Iterator[tuple[str, str, str]]:
        """Yield each image's path, its class and its split."""
        for split, part in self.images.items():
            for name, paths in part.items():
                yield from ((path, name, split) for path in paths)

    def seen_from(self, root: Path) -> Self:
        """Return the same images, with paths that start in another folder."""
        if root == self.root:
            return self
        prefix = Path(os.path.relpath(self.root, root)).as_posix()

        def moved(path: str) -> str:
            return normpath(join(prefix, path))

        images = {
            split: {name: [*map(moved, paths)] for name, paths in part.items()} for split, part in self.images.items()
        }
        groups = {moved(path): group for path, group in self.groups.items()}
        picked = {moved(path): how for path, how in self.picked.items()}
        unlabelled = frozenset(map(moved, self.unlabelled))
        return replace(self, root=root, images=images, groups=groups, unlabelled=unlabelled, picked=picked)

    def renamed(self, names: Mapping[str, str]) -> Self:
        """Return it with each class under its new name. Classes that get the same name become one."""
        images = {split: defaultdict[str, list[str]](list) for split in self.images}
        for split, part in self.images.items():
            for name, paths in part.items():
                images[split][names[name]] += paths
        words = {names.get(name, name): word for name, word in self.words.items()}
        return replace(self, images=images, words=words)

    def without(self, paths: Collection[str]) -> Self:
        images = {
            split: {name: [path for path in own if path not in paths] for name, own in part.items()}
            for split, part in self.images.items()
        }
        return replace(self, images=images)

    def warned(self, *warnings: str) -> Self:
        return replace(self, warnings=[*self.warnings, *warnings])

    def noted(self, *notes: str) -> Self:
        return replace(self, notes=[*self.notes, *notes])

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
        given = replace(given, unlabelled=len(self.unlabelled), picked=self.picked)
        return with_cut(given, [split for split in SPLITS[1:] if not self.images.get(split)])
