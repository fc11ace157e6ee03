"""Everything about the data that a trial needs: class names, and the features of the drawn images."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pretune.backbone.compute import Compute
from pretune.backbone.features import View, image_features
from pretune.backbone.loading import Backbone
from pretune.backbone.names import PUBLISHED_BACKBONES, BackboneIdentity
from pretune.data.classes import Classes
from pretune.data.inspection import Picture, Progress
from pretune.data.provenance import Provenance
from pretune.data.selection import Selection


@dataclass(frozen=True)
class Images:
    """NumPy arrays, which Ray shares between workers without copying."""

    features: NDArray[np.float32]  # [images, width], or for training [views, images, width]
    labels: NDArray[np.int64]


@dataclass(frozen=True)
class Task:
    classes: Classes
    train: Images
    val: Images
    test: Images
    backbone: BackboneIdentity
    resize: str
    provenance: Provenance


def build_task(
    selection: Selection,
    backbone: Backbone,
    compute: Compute,
    *,
    augment: str,
    views: int,
    resize: str,
    progress: Progress,
) -> Task:
    shots = selection.shots
    augmented = [View(picture, augment, number) for number in range(views) for picture in shots]
    train, val, test = image_features(
        backbone,
        [augmented, [*map(View, selection.val)], [*map(View, selection.test)]],
        compute,
        resize=resize,
        as_published=selection.dataset.benchmark,
        progress=progress,
    )
    return Task(
        selection.classes,
        Images(train.reshape(views, len(shots), val.shape[1]), _labels(shots)),
        Images(val, _labels(selection.val)),
        Images(test, _labels(selection.test)),
        backbone.identity,
        resize,
        provenance(selection, backbone.identity),
    )


def provenance(selection: Selection, backbone: BackboneIdentity) -> Provenance:
    return Provenance(selection.published, backbone.name in PUBLISHED_BACKBONES, selection.skipped)


def _labels(pictures: Sequence[Picture]) -> NDArray[np.int64]:
    return np.array([picture.example.label for picture in pictures], np.int64)
