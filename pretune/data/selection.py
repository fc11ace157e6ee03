"""The images that a run uses: drawn, opened, and with no picture in two splits."""

import hashlib
import json
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

from pretune.data.classes import Classes
from pretune.data.dataset import SPLITS, Dataset, Example
from pretune.data.draw import by_label
from pretune.data.inspection import Picture, Progress, inspect
from pretune.data.outliers import range_of
from pretune.data.pixel_range import USUAL_RULES, PixelRange, PixelRules


@dataclass(frozen=True)
class Selection:
    """The pictures that a run uses, of all the classes and in drawn order. Their labels are places in `classes`."""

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
    pixels: PixelRules = USUAL_RULES

    @property
    def pictures(self) -> list[Picture]:
        return [*self.train, *self.val, *self.test]

    @property
    def shots(self) -> list[Picture]:
        """The pictures that are trained on."""
        return [picture for picture in self.train if picture.example.label < self.classes.base_count]

    @property
    def validated(self) -> list[Picture]:
        return self.shots if self.dataset.pooled else self.val

    @property
    def spare(self) -> list[Picture]:
        """The test images, if a classifier takes them in once it is scored: when pretune cut them off itself."""
        dataset = self.dataset
        has_every_shot = len(self.train) + len(self.copies) + self.skipped >= len(dataset.train)
        return self.test if dataset.pooled and dataset.cut and has_every_shot else []

    @property
    def published(self) -> bool:
        """Whether scores on the test images compare with the papers'."""
        whole = len(self.test) == len(self.dataset.test) and not self.skipped
        return self.dataset.published and whole and self.classes.as_published

    @property
    def groups_of_shots(self) -> int:
        return len({*group_numbers(self.shots)})

    def counts(self, split: str) -> Counter[int]:
        return Counter(picture.example.label for picture in getattr(self, split))

    def fingerprint(self) -> str:
        """Return a hash of the class names and of every image's bytes, label and split, wherever they lie."""
        splits = [[(each.digest, each.example.label) for each in part] for part in (self.shots, self.val, self.test)]
        # Images that are not drawn have a say in the range.
        scale = self.pixels.pixel_range
        ranges = [[*map(float, scale)]] if isinstance(scale, tuple) else []
        used = [*self.shots, *self.val, *self.test]
        groups = [group_numbers(used)] if any(picture.example.group for picture in used) else []
        return hashlib.sha256(json.dumps([self.classes.names, splits, *ranges, *groups]).encode()).hexdigest()[:16]


def group_numbers(pictures: Sequence[Picture]) -> list[int]:
    """Number their groups as they first appear. A picture without a group forms one with its exact copies."""
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(each.example.group or (each.pixels, each.extent), len(numbers)) for each in pictures]


def differing_splits(draws: Sequence[Selection]) -> Iterator[str]:
    """Yield those of `train` and `val` for which some draws use other images, rather than the same in another order."""
    for split, drawn in (("train", [each.shots for each in draws]), ("val", [each.val for each in draws])):
        if len({frozenset(picture.digest for picture in pictures) for pictures in drawn}) > 1:
            yield split


def select(
    dataset: Dataset,
    drawn: Dataset,
    classes: Classes,
    *,
    skip_broken: bool,
    progress: Progress,
    pixels: PixelRules = USUAL_RULES,
    opened: dict[Example, Picture] | None = None,
) -> Selection:
    """Open the drawn images. Each that is left out is replaced by an undrawn one of its class, if there is one.

    A picture stays in the last split that has it, so that the test images never depend on the draw.
    Several draws can share `opened`, so that no image is read twice. Unless it is given, the pixel range is measured.
    """
    places = {label: place for place, label in enumerate(classes.labels)}
    spares = _Spares(dataset, drawn)
    kept: dict[str, list[Picture]] = {split: [] for split in SPLITS}
    broken, copies, known = [], [], {} if opened is None else opened
    later: dict[Hashable, Picture] = {}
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
                twin = later.get(picture.likeness(pixels))
                if picture.fault:
                    broken.append(picture)
                elif twin:
                    copies.append((picture, twin))
                left_out = skip_broken if picture.fault else twin is not None and not dataset.benchmark
                if left_out:
                    lost.append(classes.labels[picture.example.label])
                else:
                    kept[split].append(picture)
            done += len(wanted)
            wanted = spares.take(split, lost)
        later |= {picture.likeness(pixels): picture for picture in kept[split]}
    progress(total, total)
    skipped = len(broken) if skip_broken else 0
    selection = Selection(dataset, classes, kept["train"], kept["val"], kept["test"], broken, skipped, copies, pixels)
    scale = pixels.pixel_range or _measured_range(selection, progress)
    # Infrared may reach its highest value in a few images, which would then pass for transparent.
    bands = Counter(picture.fourth_band for picture in selection.train)
    is_infrared = pixels.fourth_band == "auto" and bands["other"] > bands["alpha"]
    return replace(
        selection, pixels=PixelRules(scale, pixels.deep_colour, "ignore" if is_infrared else pixels.fourth_band)
    )


def _measured_range(selection: Selection, progress: Progress) -> PixelRange | None:
    """All the training images decide, drawn or not, so that neither the seed nor a test image has a say."""

    def deep(pictures: list[Picture]) -> list[Picture]:
        return [picture for picture in pictures if selection.pixels.scaled([picture.extent])]

    if not (drawn := deep(selection.pictures)):
        return None
    deciding = deep(inspect(selection.dataset.train, progress)) or drawn
    is_real = any(picture.extent and picture.extent.is_real for picture in deciding)
    return range_of([picture.usual_range for picture in deciding if picture.usual_range], is_real=is_real)


class _Spares:
    """The undrawn images of each class, which replace drawn ones that are left out."""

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
