"""Making the splits that data lacks. The cut depends on the names of the files and on nothing else."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from posixpath import join, normpath
from unicodedata import normalize

from pretune.data.dataset import SPLITS, Dataset, Example
from pretune.seeds import derive_seed

_SHARES = {"val": 0.2, "test": 0.3}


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
        classes, missing = self.classes, [split for split in _SHARES if not self.images.get(split)]
        splits: dict[str, list[Example]] = {split: [] for split in SPLITS}
        for label, name in enumerate(classes):
            given = {
                split: [Example(path, label, self.root) for path in sorted(self.images.get(split, {}).get(name, ()))]
                for split in SPLITS
            }
            for split, examples in (given | cut_off(given["train"], missing)).items():
                splits[split] += examples
        train, val, test = splits.values()
        return Dataset(
            classes, train, val, test, cut=missing, warnings=self.warnings, notes=self.notes, words=self.words
        )


def cut_off(examples: list[Example], splits: Sequence[str]) -> dict[str, list[Example]]:
    """Share one class's images between `train` and these splits, with one each for as long as they last."""
    # Without the folders, so that the same images are cut alike as folders and as a table, moved or renamed.
    keys = [derive_seed(normalize("NFC", example.name.rpartition("/")[2])) for example in examples]
    order = sorted(range(len(examples)), key=keys.__getitem__)
    parts = {}
    for split in splits:
        size = min(max(1, round(_SHARES[split] * len(examples))), max(0, len(order) - 1))
        parts[split], order = order[:size], order[size:]
    return {split: [examples[index] for index in sorted(part)] for split, part in {**parts, "train": order}.items()}
