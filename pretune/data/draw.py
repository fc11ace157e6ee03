"""The few-shot draw, which picks the same images as CoOp's (Zhou et al., 2022) for the same seed."""

import random
from collections import defaultdict
from dataclasses import replace
from typing import Literal

from pretune.data.dataset import Dataset, Example

Shots = int | Literal["all"]


def draw_shots(dataset: Dataset, *, shots: Shots, val_shots: Shots, seed: int) -> Dataset:
    """Keep at most so many training and validation images of each class, and every test image.

    Three things keep this equal to CoOp's draw: one generator serves both splits, new classes are drawn although
    they are never trained on, and classes are taken in the order in which they first appear.
    """
    generator = random.Random(seed)
    train = _draw(dataset.train, shots, generator)
    return replace(dataset, train=train, val=_draw(dataset.val, val_shots, generator))


def _draw(examples: list[Example], shots: Shots, generator: random.Random) -> list[Example]:
    by_label = defaultdict(list)
    for example in examples:
        by_label[example.label].append(example)
    drawn = []
    for group in by_label.values():
        drawn += group if shots == "all" or len(group) < shots else generator.sample(group, shots)
    return drawn
