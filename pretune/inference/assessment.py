"""A prompt's scores on any labelled data: its own, another data set, or a shifted domain."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace

import numpy as np
import torch

from pretune.config.definition import Definition
from pretune.data.classes import Classes, arrange, base_first, plain
from pretune.data.dataset import Dataset, Grouping, Placement
from pretune.data.draw import draw_shots
from pretune.data.groups.splitting import split_by_groups
from pretune.data.inspection import Picture
from pretune.data.labels import whole
from pretune.data.listing import DIGITS
from pretune.data.selection import (
    DataCheck,
    Selection,
    broken_errors,
    group_numbers,
    half_warnings,
    image_warnings,
    scale_notes,
    select,
)
from pretune.data.sources import load_dataset
from pretune.decision.comparison import effective_count, share_interval
from pretune.decision.quality import Estimate, recalls
from pretune.errors import InputError, some
from pretune.inference.classifier import Classifier
from pretune.model.prompt import Prompt
from pretune.observer import Observer
from pretune.results import Provenance, Rounded, Score
from pretune.training.evaluator import evaluate
from pretune.training.task import provenance

_SETTING_OF = {"level": "group_level", "column": "group_column"}


def match_classes(prompt: Prompt, dataset: Dataset, class_names: Mapping[str, str]) -> tuple[Dataset, Classes]:
    """Give the data's classes the words and the half that they had in the prompt. On unrelated data all are new.

    Data is related if all its classes are the prompt's, or if it has all the prompt's base classes. Unrelated data
    sets often share a name or a number by chance.
    """
    given = arrange(dataset.classes, class_names, "all", dataset.words).names
    # Another table may number the same classes otherwise.
    is_worded = bool({*map(plain, dataset.words.values())} & {*map(plain, prompt.names)})
    places = _places(prompt, given if is_worded else dataset.classes, given)
    base_count = len(prompt.classes["base"])
    if len(places) < len(given) and not set(range(base_count)) <= set(places.values()):
        places = {}

    own, names = list(dataset.classes), list(given)
    for label, place in places.items():
        if own[label] not in class_names and prompt.labels[place] != prompt.names[place]:
            names[label] = prompt.names[place]
    # A classifier is not excused its other answers. ImageNet-A and ImageNet-R are, by their definition.
    absent = sorted(set(range(len(prompt.names))) - set(places.values()))
    if absent and len(places) == len(given) and not dataset.benchmark:
        places |= dict(enumerate(absent, len(own)))
        own += [prompt.labels[place] for place in absent]
        names += [prompt.names[place] for place in absent]
        warning = (
            f"These classes of the prompt have no images here, and compete all the same: {some(names[len(given) :])}."
        )
        dataset = replace(dataset, classes=own, warnings=[*dataset.warnings, warning])
    return dataset, base_first(own, names, {label for label, place in places.items() if place < base_count})


def _places(prompt: Prompt, own: list[str], names: list[str]) -> dict[int, int]:
    """Return the place among the prompt's classes of each of the data's that it knows, by label or else by words."""
    exact = {label: place for place, label in enumerate(prompt.labels)}
    loose = {plain(whole(text)): place for texts in (prompt.labels, prompt.names) for place, text in enumerate(texts)}
    found = (
        exact.get(label, loose.get(plain(whole(label)), loose.get(plain(name))))
        for label, name in zip(own, names, strict=True)
    )
    return {label: place for label, place in enumerate(found) if place is not None}


@dataclass(frozen=True)
class ClassResult:
    """How one class's images fared among all the names."""

    name: str
    """The class's name."""
    trained: bool | None
    """Whether the prompt was trained on it. It is `null` for a prompt that was imported without names."""
    images: int
    """The number of its images that were scored."""
    recall: float | None
    """The percentage of those that were classified rightly, or `null` if there are none."""
    interval: tuple[float, float] | None
    """The ends of that recall's 95% interval."""


@dataclass(frozen=True)
class Assessment:
    """A prompt's scores on some labelled images. Only Base, New and H keep the two halves of the classes apart."""

    test: Score
    """Base, New and H, and the accuracy among all the classes."""
    accuracy: float
    """The percentage of the images that were classified rightly."""
    balanced_accuracy: float
    """The mean of the classes' recalls, in percent."""
    accuracy_interval: tuple[float, float]
    """The ends of the accuracy's 95% interval."""
    balanced_interval: tuple[float, float]
    """The ends of the balanced accuracy's 95% interval."""
    groups: int
    """The number of groups that the images form. The intervals count these."""
    classes: list[ClassResult]
    """The result of each class."""
    confusion: list[list[int]]
    """Counts of images, with a row for each true class and a column for each predicted one, in the order of `classes`.
    """
    provenance: Provenance
    """The conditions behind the result."""
    fitted_images: int | None = None
    """How many images were answered by a model that was fitted on them, as under `--all-images`. A classifier knows."""


def select_test_images(prompt: Prompt, definition: Definition, observer: Observer, *, all_images: bool) -> Selection:
    """Unless the settings say otherwise, classes have the words and the half that they had in the prompt."""
    settings, [source] = definition.settings, definition.settings.sources
    observer.stage(f"Reading {source}")
    dataset = _split_as_in_training(prompt, definition, observer, all_images=all_images)
    others = [*dataset.train, *dataset.val]
    if not dataset.test:
        raise InputError(f"{source} has no test images. Add some, or score every image with --all-images.")
    dataset = replace(dataset, train=[], val=[], val_from_train=False)

    matched, classes = match_classes(prompt, dataset, settings.class_names or {})
    if "base_classes" in definition.given:
        wording = dict(zip(classes.own, classes.names, strict=True))
        classes = arrange(dataset.classes, wording, settings.base_classes)
        if seen := sorted(set(classes.new) & set(prompt.trained_on)):
            warning = f"New includes classes that the prompt was trained on: {some(seen)}."
            dataset = replace(dataset, published=False, warnings=[*dataset.warnings, warning])
    else:
        dataset = matched
    drawn = draw_shots(dataset, shots="all", val_shots="all", test_shots=settings.test_shots, seed=0)
    pixels = replace(prompt.pixels, pixel_range=settings.pixel_scale or prompt.pixels.pixel_range)
    selection = select(
        dataset, drawn, classes, skip_broken=settings.skip_broken, pixels=pixels, progress=observer.checking
    )
    if others and not dataset.benchmark:
        observer.stage(
            f"Scoring the {len(selection.test)} test images. If the prompt was not learned on this data, "
            f"--all-images adds the {len(others)} that are set aside for training and validation."
        )
    errors = [*broken_errors(selection)]
    warnings = [*image_warnings(selection), *half_warnings(classes)]
    if selection.pixels.pixel_range not in (None, prompt.pixels.pixel_range):
        warnings.append("The prompt has another pixel range or none, so predict would read these images otherwise.")
    return DataCheck(selection, errors, warnings, [*dataset.notes, *scale_notes(selection)]).accepted(observer.note)


def _split_as_in_training(prompt: Prompt, definition: Definition, observer: Observer, *, all_images: bool) -> Dataset:
    """Grouped in another way, the prompt's own data would have some of its training images among the test images."""
    settings, [source] = definition.settings, definition.settings.sources
    given = {
        name: value
        for name, value in asdict(settings.grouping).items()
        if _SETTING_OF.get(name, name) in definition.given
    }

    def split(grouping: Grouping) -> Dataset:
        named = settings.reading.named | {*prompt.labels}
        reading = replace(settings.reading, group=grouping.column, named=named, is_literal=grouping.literal)
        dataset = load_dataset(source, reading)
        if all_images and (dataset.train or dataset.val):
            every = [*dataset.train, *dataset.val, *dataset.test]
            dataset = replace(dataset, train=[], val=[], test=every, cut=[], published=False)
        elif dataset.test and "test" not in dataset.cut:  # its own test images need no others to be opened
            tested = replace(dataset, train=[], val=[], cut=[])
            tested = split_by_groups(tested, source, grouping, pooled=False, earlier=Placement(), steps=observer.images)
            return replace(tested, train=dataset.train, val=dataset.val)
        pooled = prompt.calibration is not None and not all_images
        return split_by_groups(dataset, source, grouping, pooled=pooled, earlier=Placement(), steps=observer.images)

    grouping = replace(prompt.grouping, **given)
    of_any_data = replace(grouping, level=settings.group_level, column=settings.group_column)
    if grouping != of_any_data:
        with suppress(InputError):  # other data need not have that column or that folder level
            return split(grouping)
    return split(of_any_data)


def _unflattered(
    classifier: Classifier, selection: Selection, held_out: Mapping[str, str]
) -> tuple[Selection, dict[int, int]]:
    """Leave out the images that it was fitted on, unless its answer from before is known. Return those too, by row."""
    if (calibration := classifier.prompt.calibration) is None:
        return selection, {}
    fitted = calibration.has_seen([picture.marks for picture in selection.test])
    # An answer among other classes would not be the same answer.
    is_alike = sorted(selection.classes.names) == sorted(selection.classes.base) == sorted(classifier.prompt.names)
    kept, earlier = list[Picture](), dict[int, int]()
    for picture, is_fitted in zip(selection.test, fitted, strict=True):
        if is_fitted and is_alike and (answer := held_out.get(picture.digest[:DIGITS])):
            earlier[len(kept)] = selection.classes.names.index(answer)
        elif is_fitted:
            continue
        kept.append(picture)
    if not kept:
        raise InputError(
            f"The model was fitted on all {len(fitted):,} of these test images, so its scores on them would say "
            "nothing about new ones. Give other images, or give its search's folder, which has held-out answers."
        )
    if earlier:
        classifier.observer.note(
            f"The model was fitted on {len(earlier):,} of these images, so its answers from before that are scored."
        )
    if left_out := len(fitted) - len(kept):
        classifier.observer.note(f"The model was fitted on {left_out:,} of the test images, so those are left out.")
    return replace(selection, test=kept), earlier


def assess(classifier: Classifier, selection: Selection, held_out: Mapping[str, str] | None = None) -> Assessment:
    """Without `held_out`, as under --all-images, the model answers for every image, even one that it was fitted on."""
    selection, earlier = (selection, {}) if held_out is None else _unflattered(classifier, selection, held_out)
    names, count = selection.classes.names, len(selection.classes.names)
    logits = classifier.file_logits(
        selection.test, names, selection.pixels, as_published=bool(selection.dataset.benchmark)
    ).clone()
    logits[[*earlier]] = torch.eye(count)[[*earlier.values()]]
    labels, predicted = torch.tensor([picture.example.label for picture in selection.test]), logits.argmax(dim=1)
    confusion = (labels * count + predicted).bincount(minlength=count**2).view(count, count)
    answers = predicted.numpy(), labels.numpy(), np.array(group_numbers(selection.test))
    overall, by_class = Estimate.of(*answers), recalls(*answers)
    accuracy = int(confusion.trace()) / len(labels)
    further = (encoder.identity for encoder in classifier.further.values())
    origin = classifier.compute.stamp(provenance(selection, classifier.backbone.identity, further))
    calibration = classifier.prompt.calibration
    fitted = calibration.has_seen([picture.marks for picture in selection.test]) if calibration else None
    if fitted is not None:
        fitted[[*earlier]] = False
    if fitted is not None and fitted.any():
        classifier.observer.note(_flattery(fitted, predicted == labels))
    return Assessment(
        test=evaluate(logits, labels, selection.classes.base_count).score,
        accuracy=Rounded(100 * accuracy),
        balanced_accuracy=overall.balanced,
        accuracy_interval=share_interval(accuracy, effective_count(np.ones(len(labels)), answers[2])),
        balanced_interval=(overall.low, overall.high),
        groups=overall.groups,
        classes=[_class_result(name, classifier.trained_on(name), by_class.get(at)) for at, name in enumerate(names)],
        confusion=confusion.tolist(),
        provenance=replace(origin, select_on=classifier.prompt.select_on),
        fitted_images=None if fitted is None else int(fitted.sum()),
    )


def _class_result(name: str, trained: bool | None, recall: Estimate | None) -> ClassResult:
    if recall is None:
        return ClassResult(name, trained, 0, None, None)
    return ClassResult(name, trained, recall.images, recall.balanced, (recall.low, recall.high))


def _flattery(fitted: torch.Tensor, is_right: torch.Tensor) -> str:
    if fitted.all():
        return (
            f"The model was fitted on all {len(fitted):,} of these images, so its scores on them say nothing about new "
            "ones. Give other images, or see the held-out score that its search and pretune report give."
        )
    others = is_right[~fitted]
    return (
        f"The model was fitted on {int(fitted.sum()):,} of these {len(fitted):,} images, which flatters its scores. "
        f"On the other {len(others):,}, its accuracy is {100 * others.double().mean():.1f}."
    )
