"""The images that a run uses: drawn, opened, and with no picture in two splits. No other image is read."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from pretune.data.classes import Classes
from pretune.data.dataset import SPLITS, Dataset, Example
from pretune.data.draw import by_label
from pretune.data.inspection import Picture, Progress, inspect


@dataclass(frozen=True)
class Selection:
    """Its pictures are of all the classes, in drawn order. Their labels are places in `classes`."""

    dataset: Dataset
    classes: Classes
    train: list[Picture]
    val: list[Picture]
    test: list[Picture]
    broken: list[Picture]
    """Unless they are skipped, these are in their splits too."""
    skipped: int
    copies: list[tuple[Picture, Picture]]
    """Pictures that a later split has too, each with its twin there. Only a benchmark keeps them."""

    @property
    def shots(self) -> list[Picture]:
        """The pictures that are trained on."""
        return [picture for picture in self.train if picture.example.label < self.classes.base_count]

    @property
    def published(self) -> bool:
        """Whether scores on the test images compare with the papers'."""
        whole = len(self.test) == len(self.dataset.test) and not self.skipped
        return self.dataset.published and whole and self.classes.as_published

    def counts(self, split: str) -> Counter[int]:
        return Counter(picture.example.label for picture in getattr(self, split))

    def fingerprint(self) -> str:
        """Return a hash of the class names and of every image's bytes, label and split, wherever they lie."""
        splits = [[(each.digest, each.example.label) for each in part] for part in (self.shots, self.val, self.test)]
        return hashlib.sha256(json.dumps([self.classes.names, splits]).encode()).hexdigest()[:16]


def select(
    dataset: Dataset,
    drawn: Dataset,
    classes: Classes,
    *,
    skip_broken: bool,
    progress: Progress,
    opened: dict[Example, Picture] | None = None,
) -> Selection:
    """Open the drawn images. Each that is left out is replaced by an undrawn one of its class, if there is one.

    A picture stays in the last split that has it, so that the test images never depend on the draw.
    Several draws can share `opened`, so that no image is read twice.
    """
    places = {label: place for place, label in enumerate(classes.labels)}
    spares = _Spares(dataset, drawn)
    kept: dict[str, list[Picture]] = {split: [] for split in SPLITS}
    broken, copies, known = [], [], {} if opened is None else opened
    later: dict[bytes, Picture] = {}
    total, done = sum(len(getattr(drawn, split)) for split in SPLITS), 0

    def report(count: int, _: int) -> None:
        progress(min(done + count, total - 1), total)

    for split in reversed(SPLITS):
        wanted: list[Example] = getattr(drawn, split)
        while wanted:
            lost = []
            unread = [example for example in wanted if example not in known]
            pictures = inspect([replace(example, label=places[example.label]) for example in unread], report)
            known.update(zip(unread, pictures, strict=True))
            for picture in map(known.__getitem__, wanted):
                if picture.fault:
                    broken.append(picture)
                elif twin := later.get(picture.pixels):
                    copies.append((picture, twin))
                if skip_broken if picture.fault else picture.pixels in later and not dataset.benchmark:
                    lost.append(classes.labels[picture.example.label])
                else:
                    kept[split].append(picture)
            done += len(wanted)
            wanted = spares.take(split, lost)
        later |= {picture.pixels: picture for picture in kept[split]}
    progress(total, total)
    skipped = len(broken) if skip_broken else 0
    return Selection(dataset, classes, kept["train"], kept["val"], kept["test"], broken, skipped, copies)


class _Spares:
    def __init__(self, dataset: Dataset, drawn: Dataset) -> None:
        self._dataset, self._drawn = dataset, drawn
        self._pools: dict[str, dict[int, Iterator[Example]]] = {}

    def take(self, split: str, labels: Sequence[int]) -> list[Example]:
        pool = "train" if split == "val" and self._dataset.val_from_train else split
        if labels and pool not in self._pools:
            taken = {example.name for each in SPLITS for example in getattr(self._drawn, each)}
            left = by_label([example for example in getattr(self._dataset, pool) if example.name not in taken])
            self._pools[pool] = {label: iter(group) for label, group in left.items()}
        return [spare for label in labels if (spare := next(self._pools[pool].get(label, iter(())), None))]
