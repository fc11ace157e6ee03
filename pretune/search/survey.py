"""The images that some settings select, and all that is wrong with them. Importing this imports no torch."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from pretune.data import problems
from pretune.data.classes import alike_warnings, arrange
from pretune.data.draw import draw_shots
from pretune.data.selection import Selection, select
from pretune.data.sources import DIGITS, load_dataset
from pretune.errors import InputError
from pretune.search.observer import Observer
from pretune.search.spec import Spec


@dataclass(frozen=True)
class Survey:
    selection: Selection
    errors: list[str]
    warnings: list[str]
    notes: list[str]

    def accepted(self, observer: Observer) -> Selection:
        """Pass on what the user should know, and refuse images that cannot be used."""
        for text in (*self.notes, *self.warnings):
            observer.note(text)
        if self.errors:
            raise InputError("\n".join(self.errors))
        return self.selection


def survey(spec: Spec, observer: Observer) -> Survey:
    settings = spec.settings
    observer.stage(f"Reading {settings.data}")
    dataset = load_dataset(settings.data)
    classes = arrange(dataset.classes, settings.class_names or {}, settings.base_classes)
    drawn = draw_shots(
        dataset, shots=settings.shots, val_shots=settings.val_shots, test_shots=settings.test_shots, seed=settings.seed
    )
    selection = select(dataset, drawn, classes, skip_broken=settings.skip_broken, progress=observer.checking)

    notes = []
    if settings.data == DIGITS and Path(DIGITS).is_dir():
        notes.append(f"These are scikit-learn's digits. For the folder of that name, give ./{DIGITS} as the data.")
    if settings.data != DIGITS and all(re.fullmatch(r"n?\d+", name) for name in classes.names):
        notes.append("The model reads the class names, and these are numbers. class_names can give it words.")
    if "base_classes" not in spec.given and settings.data != DIGITS and not dataset.benchmark:
        notes.append(
            f"Only {classes.base_count} of the {len(classes.names)} classes are trained on, to see how the prompt does "
            "on new ones. For a classifier of them all, use --space classifier or --set base_classes=all."
        )
    return Survey(
        selection,
        [*problems.broken_errors(selection)] or [*problems.training_errors(selection)],
        [*problems.image_warnings(selection), *problems.training_warnings(selection, settings.shots)],
        notes,
    )


def survey_with_names(spec: Spec, observer: Observer) -> Survey:
    """Judge the class names too: by the backbone's tokenizer if one was named, and else by their spelling."""
    found = survey(spec, observer)
    names, errors = found.selection.classes.names, list(found.errors)
    warnings = alike_warnings(names)
    if "backbone" in spec.given:
        from pretune.backbone.loading import load_backbone
        from pretune.prompts.sentences import name_warnings
        from pretune.search.feasibility import check_configurations

        observer.stage(f"Loading {spec.settings.backbone}")
        try:
            backbone = load_backbone(spec.settings.backbone)
            warnings = name_warnings(names, backbone.text.tokenizer)
            check_configurations(spec.space, [], found.selection, backbone)
        except InputError as error:
            errors.append(str(error))
    return replace(found, errors=errors, warnings=[*found.warnings, *warnings])
