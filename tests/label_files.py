"""A few photos to lay out and label in many ways, and ways to see how they were read."""

import re
import shlex
from pathlib import Path

from pretune.cli.flags import overrides
from pretune.config.request import load_definition
from pretune.data.dataset import SPLITS
from pretune.data.sources import load_dataset

CLASSES = ["ant", "bee", "sea gull"]
PHOTOS = [
    {"label": label, "code": code, "n": n, "id": f"p{code}{n}", "split": split, "day": n % 2}
    for code, label in enumerate(CLASSES)
    for n, split in enumerate(["train", "train", "train", "train", "val", "test"])
]
LABELS = {photo["id"]: photo["label"] for photo in PHOTOS}


def put(file, text=""):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text, "utf-8")
    return file


def lay_out(folder, place, photos=PHOTOS):
    """The files are empty, since a listing opens no photo."""
    for photo in photos:
        put(folder / place.format(**photo))
    return folder


def put_table(file, header, row, photos=PHOTOS):
    rows = [row(photo) if callable(row) else row.format(**photo) for photo in photos]
    return put(file, "\n".join([*([header] if header else []), *rows]) + "\n")


def read(data, *assignments):
    """Read some data as the command line does, with the values of `--set`."""
    definition = load_definition(None, overrides([*assignments], data=str(data)))
    return load_dataset(str(data), definition.settings.reading)


def advised(message):
    """Return the values of `--set` in a message, as a shell would pass them on."""
    return [shlex.split(typed)[0] for typed in re.findall(r"--set ('[^']*'|[\w.]+=[\w.]*\w)", str(message))]


def examples(dataset):
    return [example for split in SPLITS for example in getattr(dataset, split)]


def id_of(example):
    assert Path(example.location).is_file()
    return Path(example.name).stem[-3:]


def labels_of(dataset):
    """Return what the model would read for each photo."""
    names = [dataset.words.get(name, name) for name in dataset.classes]
    labels = {id_of(example): names[example.label] for example in examples(dataset)}
    assert len(labels) == len(examples(dataset))
    return labels


def ids_in(dataset, split):
    return [*map(id_of, getattr(dataset, split))]


def has_the_given_splits(dataset):
    return all(ids_in(dataset, split) == [each["id"] for each in PHOTOS if each["split"] == split] for split in SPLITS)
