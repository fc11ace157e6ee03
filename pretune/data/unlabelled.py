"""A folder of images without labels, and those of them that a run may learn from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Self

from pretune.data.dataset import Dataset, Example, Reading
from pretune.data.files import Walker
from pretune.data.groups.splitting import Steps, groups_without_labels
from pretune.data.inspection import Picture, faults, inspect
from pretune.data.masks import masks_among, masks_note
from pretune.data.selection import Selection
from pretune.errors import InputError, bullets
from pretune.seeds import derive_seed

# Self-training takes a few dozen images for each class, so more than these would only cost their encoding.
MOST_A_CLASS, MOST_AT_LEAST = 200, 1000


def images_in(folder: Path, reading: Reading, note: Callable[[str], None]) -> list[Example]:
    """Return those at any depth, without any masks."""
    walker = Walker(folder)
    names = [name.removeprefix("./") for name in walker.images(".")]
    masks = set() if reading.is_literal else masks_among(folder, names)
    for warning in (*walker.warnings(), *([masks_note(masks)] if masks else [])):
        note(warning)
    if not names:
        raise InputError(f"There are no images in {folder}. Give a folder that holds some.")
    return [Example(name, 0, folder) for name in names if name not in masks]


@dataclass(frozen=True)
class Unlabelled:
    """A sample of a folder that has no test image and no near-copy of one, and of other near-copies only one."""

    folder: Path
    pictures: Sequence[Picture]
    notes: Sequence[str]

    @classmethod
    def beside(cls, dataset: Dataset, folder: Path, reading: Reading, steps: Steps) -> Self:
        """Nor has it the images that a table of `pretune label` has an answer for, such as none of the classes."""
        if not folder.is_dir():
            raise InputError(f"The unlabelled images are no longer in {folder}. Put them back.")
        notes: list[str] = []
        known = [*dataset.test, *(replace(each, name=name) for each in dataset.train[:1] for name in dataset.picked)]
        barred = {Path(each.location).resolve() for each in known}
        images = sorted(images_in(folder, reading, notes.append), key=lambda each: derive_seed("unlabelled", each.name))
        most = max(MOST_AT_LEAST, MOST_A_CLASS * len(dataset.classes))
        sample = [*islice((each for each in images if Path(each.location).resolve() not in barred), most)]
        opened = inspect([*sample, *dataset.test], partial(steps, "Checking unlabelled images"))
        if broken := [each for each in opened[: len(sample)] if each.fault]:
            notes.append(f"Broken unlabelled images left out: {len(broken)}.{bullets(faults(broken))}")
        own, tested = (
            [each for each in part if not each.fault] for part in (opened[: len(sample)], opened[len(sample) :])
        )
        digests = {each.digest for each in tested}
        groups = groups_without_labels([*own, *tested], steps, near_copies=True, tested=digests) if own else []
        taken, firsts = {*groups[len(own) :]}, dict[int, Picture]()
        for picture, group in zip(own, groups, strict=False):
            firsts.setdefault(group, picture)
        if copies := sum(group in taken for group in groups[: len(own)]):
            notes.append(f"Unlabelled images that are copies or near-copies of test images are left out: {copies:,}.")
        return cls(folder, [picture for group, picture in firsts.items() if group not in taken], notes)

    def added_to(self, selection: Selection) -> Selection:
        """The images that a draw has labels for are left out of it."""
        labelled = {each.likeness(selection.pixels) for each in (*selection.shots, *selection.val)}
        left = [each for each in self.pictures if each.likeness(selection.pixels) not in labelled]
        if not left:
            raise InputError(
                f"Every sound image in {self.folder} has a label already, or is a test image or a near-copy of one. "
                "Give another folder as unlabelled, or none."
            )
        return replace(selection, unlabelled=left)
