"""From what the user typed as `data` to the images."""

import os
from pathlib import Path

from pretune.data.benchmarks import BENCHMARKS
from pretune.data.dataset import Dataset
from pretune.errors import InputError, suggest
from pretune.paths import user_path

DIGITS = "digits"
SPLIT_FILES = "split*.json"


def load_dataset(data: str) -> Dataset:
    from pretune.data.digits import load_digits
    from pretune.data.split_file import read_split_file

    return load_digits() if data == DIGITS else read_split_file(find_split_file(data))


def find_split_file(data: str) -> Path:
    """Find the split file that a benchmark's name, a folder or the file's own path stands for."""
    if benchmark := BENCHMARKS.get(data):
        path = user_path(os.environ.get("PRETUNE_DATA", ".")) / benchmark.folder / benchmark.split_file
        if not path.is_file():
            raise InputError(
                f"The benchmark '{data}' needs {path} and its images. Set PRETUNE_DATA to the folder "
                f"that holds '{benchmark.folder}' in CoOp's layout, or give that folder's path as the data."
            )
        return path
    path = Path(data)
    if path.is_file():
        return path
    if not path.is_dir():
        raise InputError(
            f"'{data}' is neither a folder nor the name of a data set. {suggest(path.name, [DIGITS, *BENCHMARKS])}"
        )
    found = sorted(path.glob(SPLIT_FILES))
    if not found:
        raise InputError(
            f"{path} has no split file. pretune reads CoOp's layout: the images, and beside them a split*.json "
            'that holds {"train": [["cat/1.jpg", 0, "cat"], ...], "val": [...], "test": [...]}.'
        )
    if len(found) > 1:
        raise InputError(f"{path} has {len(found)} split files. Give the one you mean as the data, such as {found[0]}.")
    return found[0]
