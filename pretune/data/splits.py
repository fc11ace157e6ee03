"""What people call the splits, and which of a data set's folders are its splits."""

import re
from collections.abc import Collection
from pathlib import Path

from pretune.data.dataset import SPLITS, Reading
from pretune.data.files import Walker, children, is_image
from pretune.data.labels import no_labels
from pretune.errors import InputError, some

SPLIT_NAMES = {
    word + ending: split
    for split, words in zip(SPLITS, ("train training", "val valid validation", "test testing"), strict=True)
    for word in words.split()
    for ending in ("", "_set", " set", "_data", "_images")
}
"""In lower case."""

UNLABELLED = "unlabelled"
_WORDS = SPLIT_NAMES | dict.fromkeys(("pred", "predict", "prediction", "unlabeled", UNLABELLED), UNLABELLED)
_WORDS |= {"dev": "val", "eval": "test"}  # as Hugging Face reads them

INTO_FOLDERS = (
    "Put each class's images in a folder named after it, or list paths and labels in a CSV file and give that."
)


def name_words(name: str) -> list[str]:
    """Take `seg_train`, `TrainSet` or `train2017` apart."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+|[^\W\d_]+", name)]


def split_in(name: str) -> tuple[str | None, list[str]]:
    """Return the one split that a name hints at, and its other words. `freight_train` hints at one too."""
    words = name_words(re.sub(r"(?i)(train|training|val|valid|validation|test)(set|data|images)", r"\1_\2", name))
    splits = {_WORDS[word] for word in words if word in _WORDS}
    return splits.pop() if len(splits) == 1 else None, [word for word in words if word not in _WORDS]


def split_folders(root: Path, reading: Reading, warnings: list[str]) -> dict[str, list[str]]:
    """Return the folders of each split's classes, or nothing if the folders are classes: `train` may be a vehicle."""
    folders, is_certain = children(root)[0], reading.layout == "splits"
    splits = {name: SPLIT_NAMES[name.lower()] for name in folders if name.lower() in SPLIT_NAMES}
    if "train" not in splits.values() or len(splits) == 1:
        splits = _hinted(root, folders, is_certain=is_certain) or splits
    named = [name for name in splits if splits[name] != UNLABELLED]
    others = [name for name in folders if name not in named]
    if is_certain and not named:
        raise InputError(f"{root} has no folder named train, val or test. Rename its splits, or remove layout.")
    if not any(children(root / name)[0] for name in named):
        if named and (is_certain or not others):
            raise InputError(f"{root / named[0]} holds no class folders. {INTO_FOLDERS}")
        return {}
    parts: dict[str, list[str]] = {}
    for name in named:
        parts.setdefault(splits[name], []).append(name)
    _refuse_rivals(root, parts)
    if "train" not in parts and not is_certain and all(repeated_classes(root, name, others) for name in named):
        return {"train": [""]} | {split: [inside(root, name) for name in names] for split, names in parts.items()}
    could_be_classes = {*others} - no_labels(others, reading)
    if len(splits) == 1 and not is_certain and any(Walker(root).images(name) for name in could_be_classes):
        raise InputError(
            f"In {root}, '{named[0]}' could be a split, or a class like {some(others)}. If it is a split, use "
            "--set layout=splits, which ignores the others. If it is a class, use --set layout=classes."
        )
    if others:
        warnings.append(f"Folders beside {' and '.join(named)} are ignored: {some(others)}.")
    # A split with one class would pass for a wrapper, so the other splits tell which names are classes.
    held = [children(root / inside(root, folder))[0] for folder in parts.get("train", ())]
    held += [names for folder in named if len(names := children(root / folder)[0]) > 1]
    classes = [name for names in held for name in names]
    return {split: [inside(root, folder, classes) for folder in names] for split, names in parts.items()}


def repeated_classes(root: Path, folder: str, beside: Collection[str]) -> list[str]:
    """Return the folders beside a folder that it holds again, if those are most of what it holds."""
    held = children(root / inside(root, folder))[0]
    again = [name for name in held if name in beside and name != folder.rpartition("/")[2]]
    return again if again[1:] and 2 * len(again) > len(held) else []


def _refuse_rivals(root: Path, parts: dict[str, list[str]]) -> None:
    """One split may come in numbered parts. If several do, they are folds, and each image is in many of them."""
    divided = [names for names in parts.values() if names[1:]]
    for names in divided:
        if divided[1:] or len({re.sub(r"\d+", "", name) for name in names}) > 1:
            raise InputError(
                f"{root} has both '{names[0]}' and '{names[1]}', which name the same split. Keep one of them."
            )


def inside(root: Path, folder: str, classes: list[str] | None = None) -> str:
    """Step through the folders that only wrap some class folders, as in `train/train/cat`."""
    folders, files = children(root / folder)
    if len(folders) != 1 or folders[0] in (classes or ()) or any(map(is_image, files)):
        return folder
    inner = root / folder / folders[0]
    is_wrapper = not inner.is_symlink() and children(inner)[0] and not any(map(is_image, children(inner)[1]))
    return inside(root, f"{folder}/{folders[0]}", classes) if is_wrapper else folder


def _hinted(root: Path, folders: list[str], *, is_certain: bool) -> dict[str, str]:
    """Names such as `seg_train` are splits if they differ only in that word, or if they hold the same classes."""
    hints = {name: split_in(name) for name in folders}
    splits = {name: split for name, (split, _) in hints.items() if split}
    if is_certain:
        return splits
    if "train" not in splits.values() or len(set(splits.values())) < 2:
        return {}
    are_siblings = len({tuple(hints[name][1]) for name in splits}) == 1
    held = [set(children(root / inside(root, name))[0]) for name in splits if splits[name] != UNLABELLED]
    return splits if are_siblings or (held[1:] and len(set.intersection(*held)) > 1) else {}
