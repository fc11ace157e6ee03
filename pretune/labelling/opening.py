"""From what the user names to a session. All that can be wrong with that is found before a model loads."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch

from pretune.backbone.compute import compute_on
from pretune.backbone.encoders import load_encoder
from pretune.backbone.loading import Backbone
from pretune.backbone.names import INT8
from pretune.config.definition import Definition
from pretune.data.classes import alike_warnings, plain, tidy
from pretune.data.dataset import GIVEN, PLAIN_TEMPLATE, SPLITS, Dataset, Example, Reading
from pretune.data.files import children
from pretune.data.sources import load_dataset
from pretune.data.tables.table import PICKED, checked_grid, picks_column
from pretune.data.unlabelled import images_in
from pretune.errors import InputError, some
from pretune.features.reader import Reader
from pretune.features.texts import template_features
from pretune.labelling.advice import Guesser
from pretune.labelling.encoding import Encoding
from pretune.labelling.label_file import LABEL, NONE_OF_THESE, PATH, SKIPPED, SPLIT, Cells, LabelFile, can_hold
from pretune.labelling.session import Session
from pretune.observer import Observer
from pretune.paths import user_path
from pretune.search.preparation import backbone_of


def open_session(
    typed: str | Path,
    classes: Sequence[str] | None,
    labels: str | Path | None,
    definition: Definition,
    observer: Observer,
) -> Session:
    """Nothing is encoded yet. The source is an unsorted folder, or labelled data whose labels are then given."""
    source, reading = _as_named(typed), definition.settings.reading
    if not str(typed) or not source.exists():
        raise InputError(f"There is no folder '{typed}'. Give a folder of images, or a table of labelled ones.")
    file = LabelFile(_place_of_labels(source, labels), Reading(named=reading.named, is_literal=reading.is_literal))
    names = [*{plain(name): tidy(name) for name in reversed(classes or []) if name.strip()}.values()][::-1]
    observer.stage(f"Reading {source}")
    images = images_in(source, reading, observer.note) if source.is_dir() else []
    answers = file.answers()
    if source == file.path:
        images = [Example(name, 0, source.parent) for name in answers]
    elif source.is_file() or not (names or answers):
        dataset = _labelled(source, reading, observer)
        file.begin_with(_given_rows(dataset, file, reading, _further_cells(source, file, reading)))
        images = images or [each for split in SPLITS for each in getattr(dataset, split)]
    elif sorted_by := [name for name in children(source)[0] if plain(name) in map(plain, names)]:
        observer.note(f"The folders {some(sorted_by)} are not taken for labels. To review those, leave --classes out.")
    images = _nameable(images, file, observer)

    known = dict.fromkeys(each.label for each in file.answers().values() if each.label not in (NONE_OF_THESE, SKIPPED))
    spelled = {plain(name): name for name in known}  # the file's spelling stays
    names = [*dict.fromkeys([*(name if name in known else spelled.get(plain(name), name) for name in names), *known])]
    for warning in alike_warnings(names):
        observer.note(warning)
    if strays := sorted(file.answers().keys() - {file.name_of(image.location) for image in images}):
        observer.note(
            f"{file.path} has rows for other images ({len(strays):,}), such as {strays[0]}. They stay unused."
        )
    if len(names) < 2:
        raise InputError("At least two classes are needed. Name them, as in --classes cat,dog.")
    file.check_classes(names)
    backbone, reader = _models(definition, observer)
    encoding = Encoding(images, reader, near_copies=definition.settings.near_copies)
    return Session(source.name, encoding, file, names, _guessers(definition, backbone))


def _as_named(typed: str | Path) -> Path:
    """A link to a folder stays a link, so that the labels lie beside what the user has named."""
    path = Path(typed)
    return user_path(path.parent) / path.name if path.name != ".." and path.is_dir() else user_path(typed)


def _place_of_labels(source: Path, typed: str | Path | None) -> Path:
    """By default they lie beside the folder, which so stays as it is. A table of pretune's own is changed in place."""
    if typed is None:
        is_own = source.suffix.lower() == ".csv" and source.is_file() and picks_column(checked_grid(source)) is not None
        return source if is_own else source.with_name(f"{source.stem if source.is_file() else source.name}-labels.csv")
    path = user_path(typed)
    if path.suffix.lower() != ".csv" or path.is_dir():
        raise InputError(f"The labels are kept as CSV, but --labels is {typed}. Give a file that ends in .csv.")
    return path


def _labelled(source: Path, reading: Reading, observer: Observer) -> Dataset:
    try:
        dataset = load_dataset(str(source), reading)
    except InputError as error:
        if source.is_file():
            raise
        raise InputError(
            f"To label {source}, name its classes, as in --classes cat,dog. It has no labels to review: {error}"
        ) from error
    for text in (*dataset.notes, *dataset.warnings):
        observer.note(text)
    return dataset


def _further_cells(source: Path, file: LabelFile, reading: Reading) -> dict[str, Cells]:
    """Return what else a table says of its images, such as their patients. Only one with headings does."""
    with suppress(InputError):
        if source.is_file():
            cells = LabelFile(source, reading).further_cells()
            return {file.name_of(source.parent / name): each for name, each in cells.items()}
    return {}


def _given_rows(dataset: Dataset, file: LabelFile, reading: Reading, further: Mapping[str, Cells]) -> dict[str, Cells]:
    """The data's own splits, groups and further columns stay with its labels."""
    rows, own_splits = {}, [split for split in SPLITS[1:] if getattr(dataset, split) and split not in dataset.cut]
    for split in SPLITS:
        for example in getattr(dataset, split):
            name, label = file.name_of(example.location), dataset.classes[example.label]
            cells = {PATH: name, LABEL: dataset.words.get(label, label), PICKED: GIVEN}
            cells |= {SPLIT: split if split in own_splits else "train"} if own_splits else {}
            heading = reading.group if reading.group and not reading.group.isdigit() else "group"
            rows[name] = further.get(name, {}) | cells | ({heading: example.group} if example.group else {})
    return {name: rows[name] for name in sorted(rows) if can_hold(name)}


def _nameable(images: list[Example], file: LabelFile, observer: Observer) -> list[Example]:
    odd = {image for image in images if not can_hold(file.name_of(image.location))}
    if odd:
        names = some(sorted(ascii(image.name) for image in odd), 3)
        observer.note(f"Images whose names no table can hold are left out ({len(odd):,}): {names}. Rename them.")
    return [image for image in images if image not in odd]


def _models(definition: Definition, observer: Observer) -> tuple[Backbone, Reader]:
    """The images are encoded as the classifier's search will want them."""
    settings = definition.settings
    compute = compute_on(settings.device, observer.note, settings.precisions)
    backbone = backbone_of(definition, settings.backbone, observer)
    if compute.device == "cpu" and settings.leaves_precision_open and backbone.image.is_faster_in_int8:
        compute = replace(compute, image_precision=INT8)
    further = {name: load_encoder(name) for name in settings.encoders or []}
    reading = settings.resize, settings.frames, False, settings.pixels
    return backbone, Reader(backbone.encoder, compute, *reading, must_keep=False, further=further)


def _guessers(definition: Definition, backbone: Backbone) -> Callable[[list[str]], Guesser]:
    params = definition.registry.configure(definition.space.fixed)
    words: Mapping[str, str] = definition.settings.class_names or {}
    feature = cache(lambda name: template_features((PLAIN_TEMPLATE,), [words.get(name, name)], backbone.text))
    return lambda classes: Guesser(params, torch.cat([*map(feature, classes)]), backbone.text.logit_scale)
