"""Tasks in which some base classes stand in for the new ones, so that a choice needs nothing of the real new ones."""

import random
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from pretune.data.classes import Classes
from pretune.features.images import Images
from pretune.seeds import derive_seed
from pretune.training.task import Split, Task


def folds_of(task: Task, seed: int) -> list[Task]:
    """Cut the base classes in two, as the protocol cuts all the classes. Each half is held out once."""
    base = [*range(task.classes.base_count)]
    random.Random(derive_seed(seed, "folds")).shuffle(base)
    first, second = sorted(base[::2]), sorted(base[1::2])
    return [_fold(task, first, second), _fold(task, second, first)]


def _fold(task: Task, kept: list[int], held_out: list[int]) -> Task:
    """The held-out classes' shots are not trained on, and so join the validation images."""
    assert task.plain_shots is not None
    order, classes = kept + held_out, task.classes
    places = np.full(len(classes.names), -1)
    places[order] = range(len(order))
    val = _subset(task.val.views, task.val.labels, order, places)
    spare = _subset([task.plain_shots], task.train.labels, held_out, places)
    return replace(
        task,
        classes=Classes(
            [classes.names[place] for place in order],
            [classes.labels[place] for place in order],
            [classes.own[place] for place in order],
            len(kept),
        ),
        train=_subset(task.train.views, task.train.labels, kept, places),
        val=Split([val.views[0].joined(spare.views[0])], np.concatenate([val.labels, spare.labels])),
        test=_subset(task.val.views, task.val.labels, [], places),
        texts={templates: features[kept] for templates, features in task.texts.items()},
        plain_shots=None,
        paced_as=len(task.train.labels),
    )


def _subset(views: list[Images], labels: NDArray[np.int64], wanted: list[int], places: NDArray[np.int64]) -> Split:
    rows = np.flatnonzero(np.isin(labels, wanted))
    return Split([view.take(rows.tolist()) for view in views], places[labels[rows]])
