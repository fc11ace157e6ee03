"""The few-shot draw, which picks the same images as CoOp's (Zhou et al., 2022) for the same seed."""

import random
from collections import defaultdict
from dataclasses import replace
from typing import Literal, NamedTuple

from pretune.data.cut import cut_off
from pretune.data.dataset import Dataset, Example

Shots = int | Literal["all"]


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
