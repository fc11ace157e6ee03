"""Making the splits that data lacks, and the few-shot draw.

The cut depends on the names of the files and their groups alone. The draw picks the same images as CoOp's (Zhou et al.,
2022) for the same seed.
"""

import random
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple
from unicodedata import normalize

from pretune.data.dataset import Dataset, Example
from pretune.seeds import derive_seed

_SHARES = {"val": 0.2, "test": 0.3}

Shots = int | Literal["all"]


def with_cut(dataset: Dataset, missing: list[str]) -> Dataset:
    parts = {"val": dataset.val, "test": dataset.test} | cut_off(dataset.train, missing)
    return replace(dataset, train=parts["train"], val=parts["val"], test=parts["test"], cut=missing)


def cut_off(examples: list[Example], splits: Sequence[str]) -> dict[str, list[Example]]:
    """Share each class between `train` and these splits, with a group for each for as long as they last."""
    if not splits:
        return {"train": examples}
    members = defaultdict[str, list[Example]](list)
    for example in examples:
        members[example.group or example.name].append(example)
    # Without the folders, so that the same images are cut alike as folders and as a table, moved or renamed.
    groups = sorted(members.values(), key=lambda group: derive_seed(normalize("NFC", group[0].name.rpartition("/")[2])))
    sizes, split_of = Counter(example.label for example in examples), dict[str, str]()
    for done, split in enumerate(splits):
        wanted = {label: max(1, round(_SHARES[split] * size)) for label, size in sizes.items()}
        counts = Counter(label for group in groups for label in {example.label for example in group})
        keeping = {label: max(1, min(len(splits) - done, count - 1)) for label, count in counts.items()}
        taken = take_share(groups, wanted, keeping=keeping)
        split_of |= {example.name: split for at in taken for example in groups[at]}
        groups = [group for at, group in enumerate(groups) if at not in taken]
    parts: dict[str, list[Example]] = {split: [] for split in (*splits, "train")}
    for example in examples:
        parts[split_of.get(example.name, "train")].append(example)
    return parts


def take_share(
    groups: Sequence[Sequence[Example]],
    wanted: Mapping[int, int],
    *,
    keeping: Mapping[int, int],
    first: Sequence[int] = (),
    barred: Collection[int] = (),
) -> set[int]:
    """Return the places of groups that hold about the `wanted` number of each label's images, and some at least.

    Those named `first` are taken whatever their size, and then each that brings the numbers nearer. Every class is
    left `keeping` so many groups.
    """
    labels = [[example.label for example in group] for group in groups]
    left, got, taken = Counter(label for each in labels for label in {*each}), Counter[int](), set[int]()

    def take(at: int) -> None:
        if at not in taken and at not in barred and all(left[label] > keeping[label] for label in labels[at]):
            taken.add(at)
            left.subtract({*labels[at]})
            got.update(labels[at])

    def gain(at: int) -> int:
        lacks = ((wanted[label] - got[label], labels[at].count(label)) for label in {*labels[at]})
        return sum(abs(lack) - abs(lack - count) for lack, count in lacks)

    for at in first:
        take(at)
    for at in range(len(groups)):
        if gain(at) > 0:
            take(at)
    for at in sorted(range(len(groups)), key=lambda at: len(labels[at])):
        if not all(got[label] for label in labels[at]):
            take(at)
    return taken


class Draw(NamedTuple):
    """Which training and validation images are taken."""

    shots: Shots
    seed: int


def draw_shots(dataset: Dataset, *, shots: Shots, val_shots: Shots, test_shots: Shots = "all", seed: int) -> Dataset:
    """Keep at most so many images of each class. The test images do not depend on the seed.

    Three things keep this equal to CoOp's draw: one generator serves both splits, new classes are drawn although
    they are never trained on, and classes are taken in the order in which they first appear.
    """
    generator = random.Random(seed)
    train, val = _draw(dataset.train, shots, generator), dataset.val
    if dataset.val_from_train:
        train, val = _with_undrawn(train, dataset.train)
    test = dataset.test if test_shots == "all" else _draw(dataset.test, test_shots, random.Random(0))
    return replace(dataset, train=train, val=_draw(val, val_shots, generator), test=test)


def by_label(examples: list[Example]) -> dict[int, list[Example]]:
    groups = defaultdict(list)
    for example in examples:
        groups[example.label].append(example)
    return groups


def _draw(examples: list[Example], shots: Shots, generator: random.Random) -> list[Example]:
    drawn = []
    for group in by_label(examples).values():
        drawn += group if shots == "all" or len(group) < shots else generator.sample(group, shots)
    return drawn


def _with_undrawn(drawn: list[Example], pool: list[Example]) -> tuple[list[Example], list[Example]]:
    """Return the shots and the images that are left. A class that was drawn whole gives some of its shots back."""
    names = {example.name for example in drawn}
    left = by_label([example for example in pool if example.name not in names])
    train, val = [], []
    for label, group in by_label(drawn).items():
        parts = {"train": group, "val": left[label]} if label in left else cut_off(group, ["val"])
        train += parts["train"]
        val += parts["val"]
    return train, val
