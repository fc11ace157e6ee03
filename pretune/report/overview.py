"""What `pretune data` prints."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from rich.console import RenderableType
from rich.text import Text

from pretune.data.check import DataCheck
from pretune.data.dataset import SPLITS
from pretune.report.tables import table


def overview_document(check: DataCheck) -> dict[str, Any]:
    """The document of `pretune data` has these fields.

    - `base` and `new` list the class names.
    - `train`, `val` and `test` list the drawn images of all the classes, in the order in which they were drawn.
    - `root` is the folder that those paths start from.
    - `template` is the data's own template.
    - `published_split` says whether this is a benchmark's published split.
    - `unlabelled` is the number of images that are left out for want of a label.
    - `problems` has a sentence for each error and warning.
    - `notes` says how the data was read, where that took a guess or left out masks.
    """
    selection = check.selection
    return {
        "base": selection.classes.base,
        "new": selection.classes.new,
        "root": _root(check),
        **{split: [picture.example.name for picture in getattr(selection, split)] for split in SPLITS},
        "template": selection.dataset.template,
        "published_split": selection.published,
        "unlabelled": selection.dataset.unlabelled,
        "problems": [*check.errors, *check.warnings],
        "notes": check.notes,
    }


def overview(check: DataCheck) -> Iterator[RenderableType]:
    selection, classes, dataset = check.selection, check.selection.classes, check.selection.dataset
    used = {split: selection.counts(split) for split in SPLITS}
    listed = {split: Counter(example.label for example in getattr(dataset, split)) for split in SPLITS}

    def cell(used: int, listed: int) -> str:
        return f"{used:,} of {listed:,}" if used < listed else f"{used:,}"

    rows = [
        [
            name if name == classes.own[place] else f"{name} ({classes.own[place]})",
            "base" if place < classes.base_count else "new",
            *(cell(used[split][place], listed[split][label]) for split in SPLITS),
        ]
        for place, (name, label) in enumerate(zip(classes.names, classes.labels, strict=True))
    ]
    grid = table(["Class", "Half", ">Train", ">Val", ">Test"], rows)
    grid.add_section()
    grid.add_row(f"{len(rows):,} classes", "", *(cell(used[each].total(), listed[each].total()) for each in SPLITS))
    yield grid

    lines = [f"Template: {dataset.template}", f"This is {'' if selection.published else 'not '}a published split."]
    if dataset.unlabelled:
        lines.append(f"Unlabelled images, which are left out: {dataset.unlabelled:,}.")
    if dataset.pooled:
        lines.append("The training images are cross-validated, so none is set aside for validation.")
    if dataset.cut and dataset.train:
        lines.append(f"The data has no {' or '.join(dataset.cut)} split, so pretune cut that from the training images.")
    if any(used[split].total() < listed[split].total() for split in SPLITS) and not dataset.val_from_train:
        lines.append("Only the drawn images were checked. --set shots=all --set val_shots=all checks the others too.")
    problems = [*(f"Error: {text}" for text in check.errors), *(f"Warning: {text}" for text in check.warnings)]
    yield Text("\n" + "\n".join([*lines, *(f"Note: {text}" for text in check.notes), *(problems or ["No problems."])]))


def _root(check: DataCheck) -> str | None:
    dataset = check.selection.dataset
    source = next((example.source for split in SPLITS for example in getattr(dataset, split)), b"")
    return None if isinstance(source, bytes) else str(source)
