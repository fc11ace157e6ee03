"""Everything about the data that a trial needs: class names, and the features of the drawn images."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from pretune.backbone.compute import Compute
from pretune.backbone.features import View, image_features, plain_views
from pretune.backbone.loading import Backbone
from pretune.backbone.names import BackboneIdentity
from pretune.data.dataset import Dataset
from pretune.errors import InputError


@dataclass(frozen=True)
class Images:
    """NumPy arrays, which Ray shares between workers without copying."""

    features: NDArray[np.float32]  # [images, width], or for training [views, images, width]
    labels: NDArray[np.int64]


@dataclass(frozen=True)
class Task:
    classes: list[str]
    base_count: int
    train: Images
    val: Images
    test: Images
    backbone: BackboneIdentity
    resize: str


@dataclass(frozen=True)
class Selection:
    """The images that a run uses, read and hashed."""

    dataset: Dataset
    train: list[View]
    val: list[View]
    test: list[View]

    def fingerprint(self) -> str:
        """Return a hash of the class names and of every image's bytes, label and split, wherever they lie."""
        splits = [[(view.digest, view.example.label) for view in views] for views in (self.train, self.val, self.test)]
        return hashlib.sha256(json.dumps([self.dataset.classes, splits]).encode()).hexdigest()[:16]


def select_images(drawn: Dataset) -> Selection:
    if len({example.label < drawn.base_count for example in drawn.val}) < 2:
        raise InputError("Validation H needs images of both a base and a new class. Add val rows for each class.")
    train = [example for example in drawn.train if example.label < drawn.base_count]
    views = plain_views([*train, *drawn.val, *drawn.test])
    val_start, test_start = len(train), len(train) + len(drawn.val)
    return Selection(drawn, views[:val_start], views[val_start:test_start], views[test_start:])


def build_task(
    selection: Selection,
    backbone: Backbone,
    compute: Compute,
    *,
    augment: str,
    views: int,
    resize: str,
    progress: Callable[[int, int], None],
) -> Task:
    preprocess = backbone.image.preprocess
    if resize == "pad":
        preprocess = replace(preprocess, fit="pad")
    shots = [replace(view, augment=augment, number=number) for number in range(views) for view in selection.train]
    train, val, test = image_features(backbone, [shots, selection.val, selection.test], preprocess, compute, progress)
    return Task(
        selection.dataset.classes,
        selection.dataset.base_count,
        Images(train.reshape(views, len(selection.train), val.shape[1]), _labels(selection.train)),
        Images(val, _labels(selection.val)),
        Images(test, _labels(selection.test)),
        backbone.identity,
        resize,
    )


def _labels(views: Sequence[View]) -> NDArray[np.int64]:
    return np.array([view.example.label for view in views], np.int64)
