"""From what the user typed as `data` to its images: a folder, a table, a benchmark, or a set that needs no files."""

import io
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path

from pretune.data.backdrops import BACKDROPS, load_backdrops
from pretune.data.benchmarks import BENCHMARKS, SPLIT_FILE, Benchmark
from pretune.data.benchmarks.layouts import absence, find_listing, read_benchmark, read_split_file
from pretune.data.dataset import AS_FOUND, SPLITS, Dataset, Example, Reading
from pretune.data.files import SPREADSHEETS, children, is_image, is_label_file
from pretune.data.folder_data import list_folder
from pretune.data.inventory import Inventory
from pretune.data.labels import doubt_warnings
from pretune.data.tables.table import read_table, require_classes
from pretune.errors import InputError, some, suggest
from pretune.seeds import derive_seed

_TEST_IMAGES_A_CLASS = 20

DIGITS = "digits"
_SPLIT_PATTERN = "split*.json"
_SPLIT_ROWS = re.compile(rb'"(train|val|test)"\s*:\s*\[\s*\[')
_ARCHIVES = (".zip", ".tar", ".gz", ".tgz", ".7z", ".rar")


def load_digits() -> Dataset:
    """Return scikit-learn's 8 x 8 handwritten digits (Alpaydin and Kaynak, 1998), which need no download.

    Each class is cut 50/20/30, the same way for every seed, and the first test images are kept.
    """
    from PIL import Image
    from sklearn import datasets

    source = datasets.load_digits()
    names = [str(name) for name in source.target_names]
    groups: list[list[Example]] = [[] for _ in names]
    for index, (ink, label) in enumerate(zip(source.images, source.target.tolist(), strict=True)):
        file = io.BytesIO()
        # PGM holds nothing but the pixels, so an image's hash does not depend on a compressor's version.
        Image.fromarray((255 - ink * 255 / 16).round().astype("uint8")).save(file, "PPM")
        groups[label].append(Example(f"{label}/{index}.pgm", label, file.getvalue()))

    train, val, test = [], [], []
    for group in groups:
        group.sort(key=lambda example: derive_seed(example.name))
        val_start, test_start = round(0.5 * len(group)), round(0.7 * len(group))
        train += group[:val_start]
        val += group[val_start:test_start]
        test += group[test_start:][:_TEST_IMAGES_A_CLASS]
    # A flipped or tightly cropped digit is another digit, or none.
    return Dataset(names, train, val, test, template="a handwritten digit {}.", augment="none", keeps_splits=True)


WITHOUT_FILES = {DIGITS: load_digits, BACKDROPS: load_backdrops}
"""By name. None of them may be cropped."""


def load_dataset(data: str, reading: Reading = AS_FOUND) -> Dataset:
    dataset = find_source(data, reading)()
    return _checked_groups(dataset, data, reading.group) if reading.group else dataset


def _checked_groups(dataset: Dataset, data: str, column: str) -> Dataset:
    examples = [example for split in SPLITS for example in getattr(dataset, split)]
    lacking = [example.name for example in examples if example.group is None]
    if len(lacking) == len(examples):
        raise InputError(
            f"columns.group names '{column}', but no table gives any image of {data} a group under that heading. "
            "Give a table of paths and labels with such a column, put one beside the class folders, or remove "
            "columns.group."
        )
    if not lacking:
        return dataset
    warning = f"Some images have no group under '{column}' ({len(lacking):,}), such as {lacking[0]}."
    return replace(dataset, warnings=[*dataset.warnings, warning])


def is_path(data: str) -> bool:
    """A data set's name wins over a folder of that name, unless that folder holds a split file.

    Programs may have had a folder called `backdrops` before pretune had such data, and there the folder wins.
    """
    if data == BACKDROPS:
        return Path(data).is_dir()
    return data not in (DIGITS, *BENCHMARKS) or any(Path(data).glob(_SPLIT_PATTERN))


def dataset_names(sources: list[str]) -> list[str]:
    """Return a short name for each that is safe as a folder's, and differs from the others' in any letter case."""
    names: list[str] = []
    for source in sources:
        stem = re.sub(r"[^\w-]+", "-", Path(source).stem).strip("-")[:60] or "data"
        candidates = (stem if number == 1 else f"{stem}-{number}" for number in count(1))
        names.append(next(name for name in candidates if name.casefold() not in map(str.casefold, names)))
    return names


def find_source(data: str, reading: Reading = AS_FOUND) -> Callable[[], Dataset]:
    """Tell quickly what kind of data this is, and return the call that lists it."""
    if data in WITHOUT_FILES:
        return WITHOUT_FILES[data]
    if benchmark := BENCHMARKS.get(data):
        return _benchmark_source(benchmark, benchmark.home())
    path = Path(data)
    if path.is_file():
        return _file_source(path, reading)
    if not path.is_dir():
        raise InputError(
            f"'{data}' is neither a folder, a file nor the name of a data set. "
            f"{suggest(path.name, [*WITHOUT_FILES, *BENCHMARKS])}"
        )
    split_files = sorted(path.glob(_SPLIT_PATTERN))
    if len(split_files) > 1:
        raise InputError(
            f"{path} has {len(split_files)} split files. Give the one you mean as the data, such as {split_files[0]}."
        )
    if split_files:
        return partial(_with_unread_files, _file_source(split_files[0], reading), split_files[0])
    if benchmark := _benchmark_in(path):
        return _benchmark_source(benchmark, path)
    if inside := [each.name for each in BENCHMARKS.values() if (path / each.folder / each.listing).is_file()]:
        raise InputError(f"{path} holds benchmarks. Set PRETUNE_DATA to it, and give one as the data: {some(inside)}.")
    return lambda: _dataset_of(list_folder(path, reading), reading)


def _dataset_of(inventory: Inventory, reading: Reading) -> Dataset:
    return inventory.warned(*doubt_warnings(inventory.classes, reading)).dataset()


def _with_unread_files(source: Callable[[], Dataset], split_file: Path) -> Dataset:
    dataset = source()
    unread = [name for name in children(split_file.parent)[1] if is_label_file(name) and name != split_file.name]
    if dataset.benchmark or not unread:
        return dataset
    warning = (
        f"{split_file.name} gives the labels, so these are not read: {some(unread)}. To use one, give it as the data."
    )
    return replace(dataset, warnings=[*dataset.warnings, warning])


def _file_source(path: Path, reading: Reading) -> Callable[[], Dataset]:
    ending = path.suffix.lower()
    if ending == ".json":
        if benchmark := next((each for each in BENCHMARKS.values() if each.listing == path.name), None):
            return partial(read_benchmark, benchmark, path.parent)
        if _is_split_file(path):
            return partial(read_split_file, path)
    if ending in SPREADSHEETS:
        raise InputError(f"{path} is a spreadsheet. Save it as 'CSV UTF-8', and give that file.")
    if ending == ".parquet":
        raise InputError(f"{path} is a Parquet file. Save its images as files, and their paths and labels as CSV.")
    if ending in _ARCHIVES:
        raise InputError(f"{path} is an archive. Unpack it, and give the folder.")
    if is_image(path.name):
        raise InputError(f"{path} is one image. Give a folder of class folders, or a table of paths and labels.")
    return lambda: _dataset_of(require_classes(read_table(path, reading), path), reading)


def _is_split_file(path: Path) -> bool:
    """Any other JSON file is a table. Without its zeros, UTF-16 reads as UTF-8 does."""
    content = path.read_bytes().replace(b"\0", b"")
    if path.match(_SPLIT_PATTERN):
        return not re.match(rb"\W*?\[\s*\{", content)
    return bool(_SPLIT_ROWS.search(content))


def _benchmark_in(folder: Path) -> Benchmark | None:
    """Recognise a benchmark that has no split file by its folder's name and its images' place."""
    return next(
        (
            each
            for each in BENCHMARKS.values()
            if each.layout != SPLIT_FILE and each.folder == folder.name and (folder / each.images).is_dir()
        ),
        None,
    )


def _benchmark_source(benchmark: Benchmark, folder: Path) -> Callable[[], Dataset]:
    listed = benchmark.layout in (SPLIT_FILE, "variant lists")  # these can be listed and drawn without their images
    if not find_listing(benchmark, folder).is_file() or not (listed or (folder / benchmark.images).is_dir()):
        raise absence(benchmark, folder)
    return partial(read_benchmark, benchmark, folder)
