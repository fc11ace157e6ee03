"""From what the user typed as `data` to a listing of the images."""

import codecs
import re
from collections.abc import Callable
from functools import partial
from itertools import count
from pathlib import Path

from pretune.data.benchmarks import BENCHMARKS, SPLIT_FILE, Benchmark
from pretune.data.benchmarks.layouts import absence, find_listing, read_benchmark
from pretune.data.dataset import Dataset
from pretune.data.digits import load_digits
from pretune.data.files import is_image
from pretune.data.folder_data import list_folder
from pretune.data.reading import AS_FOUND, Reading
from pretune.data.split_file import read_split_file
from pretune.data.tables.table import read_table, require_classes
from pretune.errors import InputError, some, suggest

DIGITS = "digits"
_SPLIT_PATTERN = "split*.json"
_SPREADSHEETS = (".xlsx", ".xls", ".ods", ".numbers")
_ARCHIVES = (".zip", ".tar", ".gz", ".tgz", ".7z", ".rar")


def load_dataset(data: str, reading: Reading = AS_FOUND) -> Dataset:
    return find_source(data, reading)()


def is_path(data: str) -> bool:
    """A data set's name wins over a folder of that name, unless that folder holds a split file."""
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
    if data == DIGITS:
        return load_digits
    if benchmark := BENCHMARKS.get(data):
        return _benchmark_source(benchmark, benchmark.home())
    path = Path(data)
    if path.is_file():
        return _file_source(path, reading)
    if not path.is_dir():
        raise InputError(
            f"'{data}' is neither a folder, a file nor the name of a data set. "
            f"{suggest(path.name, [DIGITS, *BENCHMARKS])}"
        )
    split_files = sorted(path.glob(_SPLIT_PATTERN))
    if len(split_files) > 1:
        raise InputError(
            f"{path} has {len(split_files)} split files. Give the one you mean as the data, such as {split_files[0]}."
        )
    if split_files:
        return _file_source(split_files[0], reading)
    if benchmark := _benchmark_in(path):
        return _benchmark_source(benchmark, path)
    if inside := [each.name for each in BENCHMARKS.values() if (path / each.folder / each.listing).is_file()]:
        raise InputError(f"{path} holds benchmarks. Set PRETUNE_DATA to it, and give one as the data: {some(inside)}.")
    return lambda: list_folder(path, reading).dataset()


def _file_source(path: Path, reading: Reading) -> Callable[[], Dataset]:
    ending = path.suffix.lower()
    if ending == ".json" and not _is_json_array(path):
        benchmark = next((each for each in BENCHMARKS.values() if each.listing == path.name), None)
        return partial(read_benchmark, benchmark, path.parent) if benchmark else partial(read_split_file, path)
    if ending in _SPREADSHEETS:
        raise InputError(f"{path} is a spreadsheet. Save it as 'CSV UTF-8', and give that file.")
    if ending == ".parquet":
        raise InputError(f"{path} is a Parquet file. Save its images as files, and their paths and labels as CSV.")
    if ending in _ARCHIVES:
        raise InputError(f"{path} is an archive. Unpack it, and give the folder.")
    if is_image(path.name):
        raise InputError(f"{path} is one image. Give a folder of class folders, or a table of paths and labels.")
    return lambda: require_classes(read_table(path, reading), path).dataset()


def _is_json_array(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(re.match(rb"\s*\[\s*\{", file.read(1000).removeprefix(codecs.BOM_UTF8)))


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
