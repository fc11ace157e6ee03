"""What is the same for all trials, and the same with half of the base classes or some of the shots held out."""

import math
import random
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.flop_counter import FlopCounterMode

from pretune.backbone.compute import Compute
from pretune.backbone.image_tower import ImageTower
from pretune.backbone.loading import Backbone
from pretune.backbone.names import PUBLISHED_BACKBONES, BackboneIdentity
from pretune.data.classes import Classes
from pretune.data.dataset import CHOSEN, PLAIN_TEMPLATE, UNGROUPED, Grouping
from pretune.data.draw import Draw
from pretune.data.inspection import Picture, Progress
from pretune.data.pixel_range import USUAL_RULES, PixelRules
from pretune.data.selection import Selection, group_numbers
from pretune.data.validation import VALIDATIONS, Validation
from pretune.features.images import Images
from pretune.features.needs import Needs
from pretune.features.reader import Reader, View
from pretune.features.texts import Described, template_features
from pretune.parts.core.part import Part
from pretune.results import Cost, Provenance
from pretune.seeds import derive_seed

FOLDS = 5

Rows = NDArray[np.intp]


def measure(compute: Callable[[], object]) -> Cost:
    """Run it once to fill any caches, once to count the FLOPs of its products and convolutions, and once to time it."""
    unknown_to_torch: dict[Any, Any] = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: _attention_flops}
    if hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        unknown_to_torch[torch.ops.mkldnn._linear_pointwise] = _linear_flops
    with torch.no_grad():
        compute()
        with FlopCounterMode(display=False, custom_mapping=unknown_to_torch) as counter:
            compute()
        start = _now()
        compute()
        return Cost(counter.get_total_flops(), 1000 * (_now() - start))


def encoding_cost(tower: ImageTower, compute: Compute) -> Cost:
    """Return that of one image's pass through an unprompted tower."""
    width, height = tower.preprocess.size
    blank = np.zeros((1, 3, height, width), np.uint8)
    return measure(lambda: tower.encode([blank], compute.for_images))


def cost_refusal(cost: Cost, max_gflops: float) -> str | None:
    gflops = cost.flops / 1e9
    if gflops <= max_gflops:
        return None
    return f"It takes more than max_gflops allows: {gflops:.4g} GFLOPs an image, against {max_gflops:g}."


def _now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def _linear_flops(x: torch.Size, weight: torch.Size, *_: Any, **__: Any) -> int:
    return 2 * math.prod(x) * weight[0]


def _attention_flops(query: torch.Size, key: torch.Size, *_: Any, **__: Any) -> int:
    return 4 * math.prod(query) * key[-2]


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
    benchmark: str | None = None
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
    unlabelled: Images | None = None
    """Only their features, and only if some part needs them."""
    unlabelled_marks: NDArray[np.int64] = field(default_factory=lambda: np.zeros((0, 2), np.int64))

    @property
    def validation(self) -> Validation:
        return VALIDATIONS[self.provenance.select_on]

    @property
    def further_widths(self) -> dict[str, int]:
        return {key: features.shape[1] for key, features in self.val.views[0].further.items()}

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
    if forms.unlabelled:
        small = Needs(features=True, further=forms.further)
        [drawn["unlabelled"]] = reader.read([[*map(View, selection.unlabelled)]], small, progress)
        drawn["unlabelled_marks"] = np.array([picture.marks for picture in selection.unlabelled])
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
        encoders={key: each.identity for key, each in reader.further.items()},
        further_costs={key: encoding_cost(each.tower, compute) for key, each in reader.further.items()},
        template=selection.dataset.template,
        benchmark=selection.dataset.benchmark,
        **drawn,
    )


def provenance(
    selection: Selection, backbone: BackboneIdentity, further: Iterable[BackboneIdentity] = ()
) -> Provenance:
    revisions = {each.name: each.revision for each in (backbone, *further) if each.revision}
    found = Provenance(selection.published, backbone.name in PUBLISHED_BACKBONES, selection.skipped)
    chosen = sum(selection.dataset.picked.get(each.example.name) == CHOSEN for each in selection.pictures)
    return replace(found, revisions=revisions, unlabelled_images=len(selection.unlabelled), chosen_images=chosen)


def view_groups(selection: Selection, augment: str, views: int, *, folds: bool) -> list[list[View]]:
    """Return the shots in each view, any spare images in each, and the plain shots, validation and test images."""
    trained = [selection.shots, selection.spare] if selection.spare else [selection.shots]
    augmented = [[View(each, augment, number) for each in pictures] for pictures in trained for number in range(views)]
    plain = (selection.shots if folds else [], selection.validated, selection.test)
    return [*augmented, *([*map(View, pictures)] for pictures in plain)]


def _labels(pictures: Sequence[Picture]) -> NDArray[np.int64]:
    return np.array([picture.example.label for picture in pictures], np.int64)


def folds_of(task: Task, seed: int) -> list[Task]:
    """Cut the base classes in two, as the protocol cuts all the classes. Each half is held out once."""
    base = [*range(task.classes.base_count)]
    random.Random(derive_seed(seed, "folds")).shuffle(base)
    first, second = sorted(base[::2]), sorted(base[1::2])
    return [_class_fold(task, first, second), _class_fold(task, second, first)]


def _class_fold(task: Task, kept: list[int], held_out: list[int]) -> Task:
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
    return [_image_fold(task, fold_of[groups] == number) for number in np.unique(fold_of[groups])]


def _image_fold(task: Task, is_held_out: NDArray[np.bool_]) -> ImageFold:
    held_out = np.flatnonzero(is_held_out)
    train, val = task.train.take(np.flatnonzero(~is_held_out).tolist()), task.val.take(held_out.tolist())
    return ImageFold(replace(task, train=train, val=val, paced_as=len(task.train.labels)), held_out)


def with_spare_images(task: Task) -> Task:
    """Return the task that trains on the test images too, and so has none left to be scored on."""
    assert task.spare
    train, plain = task.train.joined(task.spare), task.val.joined(task.test)
    return replace(task, train=train, val=plain, test=task.test.take([]), spare=None)
