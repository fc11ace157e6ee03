"""A folder in CoOp's layout: images, and a JSON file whose rows are `[path, label, class name]`."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

from pretune.data.classes import tidy
from pretune.data.dataset import SPLITS, Dataset, Example
from pretune.data.files import image_root, written_path
from pretune.data.spelling import Speller
from pretune.errors import InputError, bullets, cause_of

_Row = tuple[str, int, str]
_SHAPE = 'A split file looks like {"train": [["cat/1.jpg", 0, "cat"], ...], "val": [...], "test": [...]}.'


def read_split_file(path: Path, usual_root: Path | None = None) -> Dataset:
    rows = _read_rows(path)
    names = {label: name for _, label, name in rows["train"]}
    if problems := _label_problems(rows, names):
        raise InputError(f"{path} cannot be used:{bullets(problems)}")
    index = {label: position for position, label in enumerate(sorted(names))}
    root = image_root(path, [image for image, _, _ in rows["train"]], usual_root)
    speller = Speller(root)
    train, val, test = (
        [Example(speller.on_disk(image), index[label], root) for image, label, _ in rows[split]] for split in SPLITS
    )
    return Dataset([names[label] for label in index], train, val, test)


def _read_rows(path: Path) -> dict[str, list[_Row]]:
    from pydantic import TypeAdapter, ValidationError

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for key, count in Counter(key for key, _ in pairs).items():
            if count > 1:
                raise ValueError(f"the key '{key}' is written twice")
        return dict(pairs)

    try:
        document = json.loads(path.read_bytes(), object_pairs_hook=without_repeats)
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path} cannot be read as JSON: {cause_of(error)}. {_SHAPE}") from error
    if missing := [split for split in SPLITS if not isinstance(document, dict) or split not in document]:
        raise InputError(
            f"{path} has no {' and no '.join(map(repr, missing))} list. {_SHAPE} If it is not meant as one, rename it."
        )
    try:
        rows = TypeAdapter(dict[str, list[_Row]]).validate_python({split: document[split] for split in SPLITS})
    except ValidationError as error:
        problems = []
        for problem in error.errors():
            first, *rest = problem["loc"]
            indices = "".join(f"[{step}]" for step in rest)
            problems.append(f"{first}{indices}: {problem['msg']}")
        raise InputError(f"{path} has malformed rows. {_SHAPE}{bullets(problems, 10)}") from error
    return {split: [(written_path(image), label, tidy(name)) for image, label, name in rows[split]] for split in SPLITS}


def _label_problems(rows: dict[str, list[_Row]], names: dict[int, str]) -> list[str]:
    problems = []
    if len(names) < 2:
        problems.append("train has fewer than two classes. Base and New need at least one each.")
    for label, name in sorted({(label, name) for _, label, name in rows["train"] if name != names[label]}):
        problems.append(f"label {label} is called both '{name}' and '{names[label]}' in train. Keep one name.")
    problems += [f"label {label} has an empty name. Give it one." for label, name in names.items() if not name]
    trained = {image for image, _, _ in rows["train"]}
    validated = {image for image, _, _ in rows["val"]}
    for split, earlier in (("val", trained), ("test", trained | validated)):
        for label in sorted({label for _, label, _ in rows[split]} - names.keys()):
            problems.append(f"label {label} is in {split} but not in train, which names the classes. Add train rows.")
        if leaked := sorted({image for image, _, _ in rows[split]} & earlier):
            problems.append(
                f"{len(leaked)} of {split}'s images, such as {leaked[0]}, are in an earlier split too, "
                "which would flatter the scores. List each image in one split."
            )
    return problems
