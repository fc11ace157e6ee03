"""A prompt's scores on any labelled data: its own, another data set, or a shifted domain."""

from dataclasses import dataclass, replace

import torch

from pretune.config.spec import Spec
from pretune.data import problems
from pretune.data.check import DataCheck
from pretune.data.classes import arrange
from pretune.data.draw import draw_shots
from pretune.data.pooling import pooled
from pretune.data.provenance import Provenance
from pretune.data.selection import Selection, select
from pretune.data.sources import load_dataset
from pretune.errors import InputError, some
from pretune.inference.classifier import Classifier
from pretune.inference.matching import match_classes
from pretune.model.saved import Prompt
from pretune.runs.observer import Observer
from pretune.training.evaluation import evaluate
from pretune.training.scores import Score
from pretune.training.task import provenance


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


@dataclass(frozen=True)
class Assessment:
    """A prompt's scores on some labelled images. Only Base, New and H keep the two halves of the classes apart."""

    test: Score
    """Base, New and H, and the accuracy among all the classes."""
    accuracy: float
    """The percentage of the images that were classified rightly."""
    balanced_accuracy: float
    """The mean of the classes' recalls, in percent."""
    classes: list[ClassResult]
    """The result of each class."""
    confusion: list[list[int]]
    """Counts of images, with a row for each true class and a column for each predicted one, in the order of `classes`.
    """
    provenance: Provenance
    """The conditions behind the result."""
    fitted_images: int | None = None
    """How many of the images the model was fitted on. Only a classifier knows."""


def select_test_images(prompt: Prompt, spec: Spec, observer: Observer, *, all_images: bool) -> Selection:
    """Unless the settings say otherwise, classes have the words and the half that they had in the prompt."""
    settings, [source] = spec.settings, spec.settings.sources
    observer.stage(f"Reading {source}")
    dataset = load_dataset(source, settings.reading)
    if prompt.calibration:
        dataset = pooled(dataset)
    others = [*dataset.train, *dataset.val]
    if all_images and others:
        dataset = replace(dataset, test=[*others, *dataset.test], published=False)
    if not dataset.test:
        raise InputError(f"{source} has no test images. Add some, or score every image with --all-images.")
    dataset = replace(dataset, train=[], val=[], val_from_train=False)

    matched, classes = match_classes(prompt, dataset, settings.class_names or {})
    if "base_classes" in spec.given:
        wording = dict(zip(classes.own, classes.names, strict=True))
        classes = arrange(dataset.classes, wording, settings.base_classes)
        if seen := sorted(set(classes.new) & set(prompt.trained_on)):
            warning = f"New includes classes that the prompt was trained on: {some(seen)}."
            dataset = replace(dataset, published=False, warnings=[*dataset.warnings, warning])
    else:
        dataset = matched
    drawn = draw_shots(dataset, shots="all", val_shots="all", test_shots=settings.test_shots, seed=0)
    scale = settings.pixel_scale or prompt.pixel_range
    selection = select(
        dataset, drawn, classes, skip_broken=settings.skip_broken, pixel_range=scale, progress=observer.checking
    )
    if others and not all_images and not dataset.benchmark:
        observer.stage(
            f"Scoring the {len(selection.test)} test images. If the prompt was not learned on this data, "
            f"--all-images adds the {len(others)} that are set aside for training and validation."
        )
    errors = [*problems.broken_errors(selection)]
    warnings = [*problems.image_warnings(selection), *problems.half_warnings(classes)]
    if selection.pixel_range not in (None, prompt.pixel_range):
        warnings.append("The prompt has another pixel range or none, so predict would read these images otherwise.")
    return DataCheck(selection, errors, warnings, [*dataset.notes, *problems.scale_notes(selection)]).accepted(
        observer.note
    )


def assess(classifier: Classifier, selection: Selection) -> Assessment:
    names, count = selection.classes.names, len(selection.classes.names)
    logits = classifier.file_logits(
        selection.test, names, selection.pixel_range, as_published=selection.dataset.benchmark
    )
    labels, predicted = torch.tensor([picture.example.label for picture in selection.test]), logits.argmax(dim=1)
    confusion = (labels * count + predicted).bincount(minlength=count**2).view(count, count)
    hits, images = confusion.diagonal().tolist(), confusion.sum(dim=1).tolist()
    recalls = [100 * hit / total if total else None for hit, total in zip(hits, images, strict=True)]
    present = [recall for recall in recalls if recall is not None]
    origin = classifier.compute.stamp(provenance(selection, classifier.backbone.identity))
    calibration = classifier.prompt.calibration
    fitted = calibration.has_seen([picture.marks for picture in selection.test]) if calibration else None
    if fitted is not None and fitted.any():
        classifier.observer.note(_flattery(fitted, predicted == labels))
    return Assessment(
        test=evaluate(logits, labels, selection.classes.base_count).score,
        accuracy=round(100 * sum(hits) / len(labels), 2),
        balanced_accuracy=round(sum(present) / len(present), 2),
        classes=[
            ClassResult(name, classifier.trained_on(name), total, None if recall is None else round(recall, 2))
            for name, total, recall in zip(names, images, recalls, strict=True)
        ],
        confusion=confusion.tolist(),
        provenance=replace(origin, select_on=classifier.prompt.select_on),
        fitted_images=None if fitted is None else int(fitted.sum()),
    )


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
