"""CoOp's layout of a data set, a benchmark's folder, and whether that holds the published split."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from pretune.data.benchmarks import BENCHMARKS, SPLIT_FILE, Benchmark
from pretune.data.classes import tidy
from pretune.data.dataset import SPLITS, Dataset, Example
from pretune.data.files import Speller, Walker, children, image_root, is_image, written_path
from pretune.errors import InputError, bullets, cause_of, some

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


def read_benchmark(benchmark: Benchmark, folder: Path) -> Dataset:
    dataset = _LAYOUTS[benchmark.layout](find_listing(benchmark, folder), folder / benchmark.images)
    published = _is_published(benchmark, folder, dataset)
    return replace(dataset, template=benchmark.template, benchmark=benchmark.name, published=published)


def find_listing(benchmark: Benchmark, folder: Path) -> Path:
    """ImageNet's variants may use its own list of names."""
    imagenet = BENCHMARKS["imagenet"]
    places = [folder, folder.parent / imagenet.folder] if benchmark.listing == imagenet.listing else [folder]
    paths = [place / benchmark.listing for place in places]
    return next((path for path in paths if path.is_file()), paths[0])


def missing_parts(benchmark: Benchmark, folder: Path) -> list[str]:
    """Say what to put where."""
    parts, images, archive = [], folder / benchmark.images, benchmark.archive
    if not images.is_dir() or not any(path.is_dir() or is_image(path.name) for path in images.iterdir()):
        parts.append(f"{images}: {f'the images from {archive.url}' if archive else benchmark.by_hand}")
    if not find_listing(benchmark, folder).is_file():
        source = benchmark.split_download or (archive if benchmark.layout == "variant lists" else None)
        origin = source.url if source else "the link in DATASETS.md of github.com/KaiyangZhou/CoOp"
        parts.append(f"{folder / benchmark.listing}: from {origin}")
    return parts


def absence(benchmark: Benchmark, folder: Path, *, downloadable: bool = True) -> InputError:
    fetch = f", or run 'pretune data {benchmark.name} --download'" if downloadable and benchmark.downloads else ""
    own = f"\nIf the folder {benchmark.name} holds images of your own, give it as ./{benchmark.name}"
    return InputError(
        f"The benchmark '{benchmark.name}' is not whole in {folder}. Set PRETUNE_DATA to the folder that holds "
        f"'{benchmark.folder}' in CoOp's layout{fetch}, or put these in place:"
        + bullets(missing_parts(benchmark, folder))
        + (own if downloadable and Path(benchmark.name).is_dir() else "")
    )


def _is_published(benchmark: Benchmark, folder: Path, dataset: Dataset) -> bool:
    if [len(getattr(dataset, split)) for split in SPLITS] != benchmark.sizes:
        return False
    if benchmark.listing_sha256:
        # As CoOp writes it, so that a copy which was only indented or encoded otherwise still counts.
        content = (folder / benchmark.listing).read_bytes()
        rewritten = json.dumps(json.loads(content), indent=4).encode()
        return any(hashlib.sha256(each).hexdigest() == benchmark.listing_sha256 for each in (content, rewritten))
    return benchmark.first_image is None or dataset.train[0].name == benchmark.first_image


def _read_variant_lists(listing: Path, images: Path) -> Dataset:
    """FGVC-Aircraft: a name a line, and for each split a list of `image name`."""
    labels = {name: label for label, name in enumerate(_lines(listing))}
    splits = []
    for file in (listing.with_name(f"images_variant_{split}.txt") for split in SPLITS):
        rows = _pairs(file)
        if unknown := sorted({name for _, name in rows} - labels.keys()):
            raise InputError(f"{file} has classes that {listing.name} lacks: {some(unknown)}. Restore both files.")
        splits.append([Example(f"{image}.jpg", labels[name], images) for image, name in rows])
    return Dataset([*labels], splits[0], splits[1], splits[2])


def _read_imagenet(listing: Path, images: Path) -> Dataset:
    names = dict(_pairs(listing))
    folders = _synsets(images / "train", names, listing)
    train, test = (_examples(images, [f"{split}/{folder}" for folder in folders]) for split in ("train", "val"))
    return Dataset([names[folder] for folder in folders], train, [], test, val_from_train=True)


def _read_synset_folders(listing: Path, images: Path) -> Dataset:
    """A test set whose classes are those that have a folder: 200 of ImageNet's in ImageNet-A and ImageNet-R."""
    names = dict(_pairs(listing))
    folders = _synsets(images, names, listing)
    return Dataset([names[folder] for folder in folders], [], [], _examples(images, folders))


def _read_numbered_folders(listing: Path, images: Path) -> Dataset:
    """A test set whose folders are numbered by the lines of the listing."""
    names = [name for _, name in _pairs(listing)]
    return Dataset(names, [], [], _examples(images, [str(label) for label in range(len(names))]))


def _synsets(parent: Path, names: dict[str, str], listing: Path) -> list[str]:
    folders = children(parent)[0]
    if unknown := [folder for folder in folders if folder not in names]:
        raise InputError(f"{parent} has folders that {listing} does not name: {some(unknown)}. Remove or name them.")
    if not folders:
        raise InputError(f"{parent} has no class folders. Sort its images into folders such as n01440764.")
    return folders


def _examples(images: Path, folders: list[str]) -> list[Example]:
    if absent := [folder for folder in folders if not (images / folder).is_dir()]:
        raise InputError(f"{images} lacks the class folders {some(absent)}. Sort the images into them.")
    walker = Walker(images)
    return [Example(name, label, images) for label, folder in enumerate(folders) for name in walker.images(folder)]


def _pairs(file: Path) -> list[tuple[str, str]]:
    pairs = [line.split(maxsplit=1) for line in _lines(file)]
    if alone := [pair[0] for pair in pairs if len(pair) < 2]:
        raise InputError(f"{file} has no class name after {some(alone)}. Restore it.")
    return [(key, name) for key, name in pairs]


def _lines(file: Path) -> list[str]:
    try:
        return [line.strip() for line in file.read_text("utf-8-sig").splitlines() if line.strip()]
    except (OSError, UnicodeError) as error:
        raise InputError(f"{file} cannot be read: {cause_of(error)}. Restore it, as UTF-8 text.") from error


_LAYOUTS: dict[str, Callable[[Path, Path], Dataset]] = {
    SPLIT_FILE: read_split_file,
    "variant lists": _read_variant_lists,
    "imagenet": _read_imagenet,
    "synset folders": _read_synset_folders,
    "numbered folders": _read_numbered_folders,
}
