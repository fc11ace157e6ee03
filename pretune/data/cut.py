"""Making the splits that data lacks. The cut depends on the names of the files and on nothing else."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from unicodedata import normalize

from pretune.data.dataset import Dataset, Example
from pretune.seeds import derive_seed

_SHARES = {"val": 0.2, "test": 0.3}


def with_cut(dataset: Dataset, missing: list[str]) -> Dataset:
    parts = [cut_off([*own], missing) for _, own in groupby(dataset.train, lambda example: example.label)]
    cut = {split: [example for part in parts for example in part[split]] for split in ("train", *missing)}
    return replace(dataset, **cut, cut=missing)  # type: ignore[arg-type]


def cut_off(examples: list[Example], splits: Sequence[str]) -> dict[str, list[Example]]:
    """Share one class's images between `train` and these splits, with one each for as long as they last."""
    # Without the folders, so that the same images are cut alike as folders and as a table, moved or renamed.
    keys = [derive_seed(normalize("NFC", example.name.rpartition("/")[2])) for example in examples]
    order = sorted(range(len(examples)), key=keys.__getitem__)
    parts = {}
    for split in splits:
        size = min(max(1, round(_SHARES[split] * len(examples))), max(0, len(order) - 1))
        parts[split], order = order[:size], order[size:]
    return {split: [examples[index] for index in sorted(part)] for split, part in {**parts, "train": order}.items()}
