"""The images that some settings select, and all that is wrong with them. Importing this imports no torch."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from pretune.config.definition import Definition
from pretune.config.settings import PAPER_VAL_SHOTS
from pretune.data.classes import alike_warnings, arrange, is_code
from pretune.data.dataset import Example, Placement
from pretune.data.draw import Draw, draw_shots
from pretune.data.groups.splitting import split_by_groups
from pretune.data.inspection import Picture
from pretune.data.listing import Listing
from pretune.data.selection import (
    DataCheck,
    Selection,
    broken_errors,
    image_warnings,
    scale_notes,
    select,
    training_errors,
    training_warnings,
)
from pretune.data.sources import DIGITS, WITHOUT_FILES, load_dataset
from pretune.data.unlabelled import Unlabelled
from pretune.decision.search import Search
from pretune.errors import InputError
from pretune.observer import Observer
from pretune.store.manifest import draw_key, joined


def select_all(
    definition: Definition, observer: Observer, earlier: Mapping[str, Listing] = {}, draws: Sequence[Draw] = ()
) -> dict[str, dict[Draw, Selection]]:
    """Return some draws, or else all that may be needed, of every data set, by name, or refuse them all.

    A search that goes on gives its `earlier` listing of each, so that no image changes sides or brightness.
    """
    settings = definition.settings
    draws, selections = [*draws] or definition.all_draws, {}
    for name, source in definition.sources.items():
        listing = earlier.get(name)
        prefix = f"{name}: " if settings.sources[1:] else ""
        try:
            found = dict(zip(draws, _checked_draws(definition, source, draws, observer, listing), strict=True))
            # Other seeds' draws would repeat these warnings, with other counts.
            first = [each for draw, each in found.items() if draw.seed == draws[0].seed]
            for text in dict.fromkeys(text for each in first for text in (*each.notes, *each.warnings)):
                observer.note(prefix + text)
            if errors := dict.fromkeys(error for each in found.values() for error in each.errors):
                raise InputError("\n".join(errors))
        except InputError as error:
            raise InputError(f"{prefix}{error}") from error
        selections[name] = {draw: each.selection for draw, each in found.items()}
    if len({bool(drawn[draws[0]].classes.new) for drawn in selections.values()}) > 1:
        raise InputError("Some of these data sets have new classes and some have none. Use base_classes: half, or all.")
    return selections


def drawn_again(search: Search, dataset: str, source: str, draws: Sequence[Draw]) -> list[Selection]:
    """Return some of a search's draws of a data set, or none if `source` does not hold the images that it had."""
    manifest = search.manifest
    checked = [draw for draw in draws if draw_key(draw) in manifest.draws]
    keys = [*map(draw_key, checked)]
    places = dict(zip(manifest.datasets, search.settings.sources, strict=True)) | {dataset: source}
    own = manifest.fingerprints.get(dataset, {})
    # Without a fingerprint of its own, it is known only together with the others.
    names, known = ([dataset], own) if own.keys() >= {*keys} else (manifest.datasets, manifest.draws)
    settings = replace(search.settings, data=[places[name] for name in names])
    stored_names = {places[name]: name for name in names}
    definition = replace(search.definition, settings=settings, descriptions=None, stored_names=stored_names)
    found = [*select_all(definition, Observer(), search.listings, draws).values()]
    fingerprints = [joined([drawn[draw].fingerprint() for drawn in found]) for draw in checked]
    return [*found[names.index(dataset)].values()] if checked and fingerprints == [*map(known.get, keys)] else []


def _checked_draws(
    definition: Definition, source: str, draws: list[Draw], observer: Observer, earlier: Listing | None = None
) -> Iterator[DataCheck]:
    settings = definition.settings
    observer.stage(f"Reading {source}")
    dataset = load_dataset(source, settings.reading)
    classes = arrange(dataset.classes, settings.class_names or {}, settings.base_classes, dataset.words)
    dataset = split_by_groups(
        dataset,
        source,
        settings.grouping,
        pooled=settings.validation.makes_classifier,
        earlier=earlier.placement if earlier else Placement(),
        steps=observer.images,
        tested=settings.test_images or (),
    )

    notes = [*dataset.notes]
    if source == DIGITS and Path(DIGITS).is_dir():
        notes.append(f"These are scikit-learn's digits. For the folder of that name, give ./{DIGITS} as the data.")
    if source != DIGITS and all(map(is_code, classes.names)):
        notes.append("The model reads the class names, and these are numbers. class_names can give it words.")
    is_own_data = source not in WITHOUT_FILES and not dataset.benchmark
    if "base_classes" not in definition.given and classes.new and is_own_data and not settings.protocol:
        notes.append(
            f"Only {classes.base_count} of the {len(classes.names)} classes are trained on, to see how the prompt does "
            "on new ones. For a classifier of them all, use --space classifier or --set base_classes=all."
        )

    of_descriptions = [*definition.descriptions.warnings(classes)] if definition.descriptions else []

    unlabelled = None
    if settings.unlabelled:
        observer.stage(f"Reading {settings.unlabelled}")
        unlabelled = Unlabelled.beside(dataset, Path(settings.unlabelled), settings.reading, observer.images)
        notes += unlabelled.notes

    opened: dict[Example, Picture] = {}
    pixels = settings.pixels
    for shots, seed in draws:
        # CoOp validates on no more images than it trains on.
        val_shots = min(shots, PAPER_VAL_SHOTS) if settings.protocol and shots != "all" else settings.val_shots
        drawn = draw_shots(dataset, shots=shots, val_shots=val_shots, test_shots=settings.test_shots, seed=seed)
        progress = Observer().checking if opened else observer.checking
        selection = select(
            dataset,
            drawn,
            classes,
            skip_broken=settings.skip_broken,
            progress=progress,
            pixels=pixels,
            opened=opened,
        )
        if earlier and not pixels.pixel_range and earlier.has_images_of(selection):
            selection = replace(selection, pixels=replace(selection.pixels, pixel_range=earlier.pixel_range))
        pixels = selection.pixels  # measured once, for all the draws
        yield DataCheck(
            unlabelled.added_to(selection) if unlabelled else selection,
            [*broken_errors(selection)] or [*training_errors(selection, settings.validation)],
            [*image_warnings(selection), *training_warnings(selection, shots), *of_descriptions],
            [*notes, *scale_notes(selection)],
        )


def check_data(definition: Definition, observer: Observer) -> DataCheck:
    """Judge the class names too: by the backbone's tokenizer if one was named, and else by their spelling."""
    [found] = _checked_draws(definition, definition.settings.sources[0], definition.settings.draws[:1], observer)
    names, errors = found.selection.classes.names, list(found.errors)
    warnings = alike_warnings(names)
    if "backbone" in definition.given:
        from pretune.backbone.loading import load_backbone
        from pretune.features.sentences import name_warnings
        from pretune.model.feasibility import check_configurations

        observer.stage(f"Loading {definition.settings.backbone}")
        try:
            backbone = load_backbone(definition.settings.backbone)
            warnings = name_warnings(names, backbone.text.tokenizer)
            check_configurations(definition.space.part_by_part(), definition.registry, backbone, found.selection)
        except InputError as error:
            errors.append(str(error))
    return replace(found, errors=errors, warnings=[*found.warnings, *warnings])
