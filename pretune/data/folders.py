"""A folder of class folders, or of `train`, `val` and `test` folders that hold them."""

from collections import defaultdict
from pathlib import Path

from pretune.data.classes import tidy
from pretune.data.cut import SPLIT_NAMES, split_listing
from pretune.data.dataset import SPLITS, Dataset
from pretune.data.files import Walker, children, is_image
from pretune.errors import InputError, some

_REMEDY = "Put each class's images in a folder named after it, or list paths and labels in a CSV file and give that."


def read_folders(root: Path) -> Dataset:
    root = _unwrapped(root)
    walker, warnings = Walker(root), list[str]()
    parts = _split_folders(root, warnings) or {"train": ""}
    listing = {split: _classes(walker, folder, warnings) for split, folder in parts.items()}
    names = {name for part in listing.values() for name in part}
    if len(names) < 2:
        found = f"only one class, '{names.pop()}'" if names else "no class folder with images"
        tables = [name for name in children(root)[1] if name.lower().endswith((".csv", ".tsv"))]
        remedy = f"If {root / tables[0]} holds the labels, give that file as the data." if tables else _REMEDY
        raise InputError(" ".join([f"{root} has {found}, and at least two are needed. {remedy}", *walker.warnings()]))
    if parts == {"train": ""}:
        warnings += _nesting_warnings(root)
    return split_listing(listing, root, warnings + walker.warnings())


def _unwrapped(root: Path) -> Path:
    """Step into a folder that only wraps the data, as unpacking an archive leaves it."""
    folders, files = children(root)
    if len(folders) != 1 or folders[0].lower() in SPLIT_NAMES or any(map(is_image, files)):
        return root
    inner = root / folders[0]
    return inner if not any(map(is_image, children(inner)[1])) and children(inner)[0] else root


def _split_folders(root: Path, warnings: list[str]) -> dict[str, str]:
    """Return the folder of each split, or nothing if the folders are classes: `train` may be a vehicle."""
    folders = children(root)[0]
    named = [name for name in folders if name.lower() in SPLIT_NAMES]
    others = [name for name in folders if name not in named]
    if not any(children(root / name)[0] for name in named):
        if named and not others:
            raise InputError(f"{root / named[0]} holds no class folders. {_REMEDY}")
        return {}
    if len(named) == 1 and any(Walker(root).images(name) for name in others):
        raise InputError(
            f"In {root}, '{named[0]}' could be a split, or a class like {some(others)}. If it is a split, give "
            f"{root / named[0]} as the data. If it is a class, rename its folder, and give its words in class_names."
        )
    parts: dict[str, str] = {}
    for name in named:
        if (other := parts.setdefault(SPLIT_NAMES[name.lower()], name)) != name:
            raise InputError(f"{root} has both '{other}' and '{name}', which name the same split. Keep one of them.")
    if others:
        warnings.append(f"Folders beside {' and '.join(named)} are ignored: {some(others)}.")
    return parts


def _nesting_warnings(root: Path) -> list[str]:
    """Splits under names of their own would pass for two or three classes."""
    folders = children(root)[0]
    inner = [children(root / name)[0] for name in folders] if len(folders) <= len(SPLITS) else [[]]
    if len(inner[0]) < 2 or any(each != inner[0] for each in inner):
        return []
    return [
        f"The classes are {some(folders)}, though each holds the folders {some(inner[0])}. "
        "If the first are splits, rename them train, val and test."
    ]


def _classes(walker: Walker, parent: str, warnings: list[str]) -> dict[str, list[str]]:
    folders, files = children(walker.root / parent)
    prefix = f"{parent}/" if parent else ""
    if loose := [prefix + name for name in files if is_image(name)]:
        warnings.append(f"Images that lie in no class folder are ignored: {some(loose)}.")
    classes, empty, above = defaultdict[str, list[str]](list), [], ((walker.root / parent).resolve(),)
    for folder in folders:
        if any(0xD800 <= ord(letter) <= 0xDFFF for letter in folder):
            raise InputError(f"The name of the folder {prefix + folder!a} in {walker.root} is not UTF-8. Rename it.")
        if images := walker.images(prefix + folder, above):
            classes[tidy(folder)] += images
        else:
            empty.append(prefix + folder)
    if empty:
        warnings.append(f"Folders without images are ignored: {some(empty)}.")
    return classes
