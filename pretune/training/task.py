"""Everything that a trial needs and that is the same for all trials: the classes, the images, and what is frozen."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from pretune.backbone.image_tower import ImageTower
from pretune.backbone.loading import Backbone
from pretune.backbone.names import PUBLISHED_BACKBONES, BackboneIdentity
from pretune.data.classes import Classes
from pretune.data.dataset import PLAIN_TEMPLATE, UNGROUPED, Grouping
from pretune.data.draw import Draw
from pretune.data.inspection import Picture, Progress
from pretune.data.pixel_range import USUAL_RULES, PixelRules
from pretune.data.provenance import Provenance
from pretune.data.selection import Selection, group_numbers
from pretune.data.validation import VALIDATIONS, Validation
from pretune.features.images import Images
from pretune.features.needs import Needs
from pretune.features.reader import Reader
from pretune.features.texts import Described, template_features
from pretune.features.views import View
from pretune.parts.core.part import Part
from pretune.results import Cost
from pretune.training.cost import encoding_cost


@dataclass(frozen=True)
class Split:
    """Labelled images."""

    views: list[Images]
    """The same images, seen in several ways. Validation and test images have one view."""
    labels: NDArray[np.int64]

    def take(self, rows: list[int]) -> Self:
        return type(self)([view.take(rows) for view in self.views], self.labels[rows])

    def below(self, label: int) -> Self:
        return self.take(np.flatnonzero(self.labels < label).tolist())

    def joined(self, other: Self) -> Self:
        views = [ours.joined(theirs) for ours, theirs in zip(self.views, other.views, strict=True)]
        return type(self)(views, np.concatenate([self.labels, other.labels]))


@dataclass(frozen=True)
class Task:
    """One draw of one data set, ready to train on."""

    classes: Classes
    train: Split
    val: Split
    """For cross-validation, these are the shots themselves, without augmentation."""
    test: Split
    backbone: BackboneIdentity
    resize: str
    frames: int
    provenance: Provenance
    image_tower: ImageTower | None = None
    """Only if some trial needs more of the images than their features."""
    texts: dict[tuple[str, ...], NDArray[np.float32]] = field(default_factory=dict)
    """The base classes' frozen features under each set of templates that some part needs."""
    frozen_cost: Cost = field(default_factory=Cost)
    """Of one image's pass through the unprompted tower."""
    encoders: dict[str, BackboneIdentity] = field(default_factory=dict)
    """By key, the further encoders whose features its images have."""
    further_costs: dict[str, Cost] = field(default_factory=dict)
    """Of one image's pass through each of those."""
    template: str = PLAIN_TEMPLATE
    """The data's own."""
    plain_shots: Images | None = None
    """The shots without augmentation, if folds will validate on them."""
    paced_as: int | None = None
    """A fold's epoch has as many steps as one over so many shots: those of all the base classes."""
    pixels: PixelRules = USUAL_RULES
    described: Described = field(default_factory=dict)
    spare: Split | None = None
    """The test images in the shots' views, if a classifier is in the end fitted to them too."""
    marks: NDArray[np.int64] = field(default_factory=lambda: np.zeros((0, 2), np.int64))
    """For cross-validation, the `Picture.marks` of the shots and then of the spare images."""
    groups: NDArray[np.int64] = field(default_factory=lambda: np.zeros(0, np.int64))
    """The numbers of those images' groups."""
    grouping: Grouping = UNGROUPED
    objective: str = "h"
    """The setting of that name."""

    @property
    def validation(self) -> Validation:
        return VALIDATIONS[self.provenance.select_on]

    @property
    def is_pooled(self) -> bool:
        """Whether its shots are validated on in folds, having no validation images beside them."""
        return len(self.marks) > 0

    def all_images(self) -> list[Images]:
        plain = [] if self.plain_shots is None else [self.plain_shots]
        splits = [self.train, self.val, self.test, *([self.spare] if self.spare else [])]
        return [*(view for split in splits for view in split.views), *plain]

    def frozen_text(self, part: Part) -> NDArray[np.float32]:
        templates = part.needs().templates
        if templates not in self.texts:
            raise LookupError(f"The templates of '{part.name}' vary within a range. List that parameter's values")
        return self.texts[templates]


Tasks = dict[Draw, dict[str, Task]]
"""By draw, and then by the data set's name."""


def build_task(
    selection: Selection,
    backbone: Backbone,
    reader: Reader,
    needs: Collection[Needs],
    *,
    augment: str,
    views: int,
    progress: Progress,
    folds: bool = False,
    like: Task | None = None,
) -> Task:
    """The needs are those of all the parts that will be trained on this task.

    `like` is another draw of the same data, which lends what no draw changes.
    """
    compute, forms = reader.compute, Needs.of_all(needs)
    *groups, tested = view_groups(selection, augment, views, folds=folds)
    *augmented, plain_shots, val, test = reader.read([*groups, [] if like else tested], forms, progress)
    drawn: dict[str, Any] = {
        "train": Split(augmented[:views], _labels(selection.shots)),
        "spare": Split(augmented[views:], _labels(selection.spare)) if selection.spare else None,
        "val": Split([val], _labels(selection.validated)),
        "provenance": provenance(selection, backbone.identity),
        "plain_shots": plain_shots if folds else None,
        "pixels": reader.pixels,
        "grouping": selection.dataset.grouping,
    }
    if selection.dataset.pooled:
        fitted = [*selection.shots, *selection.spare]
        drawn["marks"] = np.array([picture.marks for picture in fitted])
        drawn["groups"] = np.array(group_numbers(fitted))
    if like:
        backbone.image.module.cpu()
        return replace(like, **drawn)
    texts = {}
    if wanted := {each.templates for each in needs if each.templates}:
        tower = backbone.text.to(compute)
        texts = {each: template_features(each, selection.classes.base, tower).cpu().numpy() for each in wanted}
    frozen_cost = encoding_cost(backbone.image, compute)
    backbone.image.module.cpu()  # so that workers without a GPU can unpickle it
    return Task(
        selection.classes,
        test=Split([test], _labels(selection.test)),
        backbone=backbone.identity,
        resize=reader.resize,
        frames=reader.frames,
        image_tower=backbone.image if forms.has_large_forms else None,
        texts=texts,
        frozen_cost=frozen_cost,
        encoders={key: reader.further[key].identity for key in forms.encoders},
        further_costs={key: encoding_cost(reader.further[key].tower, compute) for key in forms.encoders},
        template=selection.dataset.template,
        **drawn,
    )


def provenance(selection: Selection, backbone: BackboneIdentity) -> Provenance:
    return Provenance(selection.published, backbone.name in PUBLISHED_BACKBONES, selection.skipped)


def view_groups(selection: Selection, augment: str, views: int, *, folds: bool) -> list[list[View]]:
    """Return the shots in each view, any spare images in each, and the plain shots, validation and test images."""
    trained = [selection.shots, selection.spare] if selection.spare else [selection.shots]
    augmented = [[View(each, augment, number) for each in pictures] for pictures in trained for number in range(views)]
    plain = (selection.shots if folds else [], selection.validated, selection.test)
    return [*augmented, *([*map(View, pictures)] for pictures in plain)]


def _labels(pictures: Sequence[Picture]) -> NDArray[np.int64]:
    return np.array([picture.example.label for picture in pictures], np.int64)
