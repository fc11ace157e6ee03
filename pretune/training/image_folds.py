"""Tasks that hold out some of the shots, so that each is validated on once."""

import random
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from pretune.seeds import derive_seed
from pretune.training.task import Task

FOLDS = 5

Rows = NDArray[np.intp]


@dataclass(frozen=True)
class ImageFold:
    """A task whose validation images are the shots that it does not train on."""

    task: Task
    held_out: Rows
    """Their places among all the shots."""

    def thinned(self, share: float, least: int) -> Self:
        """Return it with a share of each class's shots, but at least so many."""
        labels, kept = self.task.train.labels, []
        for label in np.unique(labels):
            own = np.flatnonzero(labels == label)
            count = min(len(own), max(least, round(share * len(own))))
            kept += own[np.linspace(0, len(own) - 1, count).round().astype(int)].tolist()
        return replace(self, task=replace(self.task, train=self.task.train.take(sorted(kept))))


def image_folds(task: Task, seed: int) -> list[ImageFold]:
    """Deal each class's groups to the folds, the largest first. A divided group would give its own labels away."""
    labels, groups = task.train.labels.tolist(), task.groups[: len(task.train.labels)]
    members = defaultdict[int, Counter[int]](Counter)
    for at in np.sort(np.unique(task.marks[: len(labels), 0], return_index=True)[1]).tolist():  # copies count once
        members[int(groups[at])][labels[at]] += 1
    order = [*members]
    random.Random(derive_seed(seed, "image folds")).shuffle(order)
    order.sort(key=lambda group: (next(iter(members[group])), -members[group].total()))

    dealt, sizes, fold_of = [Counter[int]() for _ in range(FOLDS)], [0] * FOLDS, np.zeros(groups.max() + 1, int)
    for group in order:
        own = members[group]
        crowding = [sum(fold[label] * count for label, count in own.items()) for fold in dealt]
        *_, emptiest = min(zip(crowding, sizes, range(FOLDS), strict=True))
        dealt[emptiest].update(own)
        sizes[emptiest] += own.total()
        fold_of[group] = emptiest
    return [_fold(task, fold_of[groups] == number) for number in np.unique(fold_of[groups])]


def _fold(task: Task, is_held_out: NDArray[np.bool_]) -> ImageFold:
    held_out = np.flatnonzero(is_held_out)
    train, val = task.train.take(np.flatnonzero(~is_held_out).tolist()), task.val.take(held_out.tolist())
    return ImageFold(replace(task, train=train, val=val, paced_as=len(task.train.labels)), held_out)


def with_spare_images(task: Task) -> Task:
    """Return the task that trains on the test images too, and so has none left to be scored on."""
    assert task.spare
    train, plain = task.train.joined(task.spare), task.val.joined(task.test)
    return replace(task, train=train, val=plain, test=task.test.take([]), spare=None)
