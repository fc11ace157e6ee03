"""A folder of class folders, or of splits or batches that hold them."""

from collections import Counter, defaultdict
from pathlib import Path

from pretune.data.classes import is_code, tidy
from pretune.data.files import Walker, children, is_image
from pretune.data.inventory import Inventory
from pretune.data.split_folders import INTO_FOLDERS, inside, split_folders
from pretune.data.split_names import SPLIT_NAMES, name_words, split_in
from pretune.errors import InputError, some

_Classes = dict[str, list[str]]
_NO_CLASSES = {"images", "imgs", "masks", "annotations", "labels", "jpegimages", "thumbnails", "unsorted", "unlabeled"}


def read_folders(root: Path, layout: str = "auto") -> Inventory:
    walker, warnings = Walker(root), list[str]()
    if layout == "batches":
        images = {"train": _of_batches(walker, warnings)}
    elif layout != "classes" and (parts := split_folders(root, warnings, is_certain=layout == "splits")):
        images = {split: _classes(walker, folder, warnings) for split, folder in parts.items()}
        images = _without_unsorted(root, images, parts, warnings, is_certain=layout == "splits")
    else:
        images = {"train": _classes(walker, "", warnings)}
        if layout == "auto":
            images = _split_within_classes(images["train"]) or images
            warnings += _nesting_warnings(root) if len(images) == 1 else []
    inventory = Inventory(root, images)
    if len(inventory.classes) < 2:
        found = f"only one class, '{inventory.classes[0]}'" if inventory.classes else "no class folder with images"
        holders = [root / name for name in inventory.classes if (root / name).is_dir() and children(root / name)[0][1:]]
        remedy = f"If the classes are in {holders[0]}, give that folder as the data." if holders else INTO_FOLDERS
        raise InputError(" ".join([f"{root} has {found}, and at least two are needed. {remedy}", *walker.warnings()]))
    if layout == "auto" and (odd := _doubtful(inventory.classes)):
        warnings.append(f"These folders are taken for classes, and may be none: {some(odd)}. If so, move them away.")
    return Inventory(root, images, warnings + walker.warnings())


def are_containers(names: list[str]) -> bool:
    """Tell folders such as `part_1` and `part_2`, which say nothing of what their images show."""
    stems = {tuple(word for word in name_words(name) if word[1:] and not word.isdecimal()) for name in names}
    is_series = len(stems) == 1 and not all(map(is_code, names))
    return is_series or bool(_doubtful(names))


def _doubtful(names: list[str]) -> list[str]:
    """One `train` may be a vehicle, but not beside `test1`."""
    hints = {name: split_in(name) for name in names}
    splits = [name for name, (split, rest) in hints.items() if split and all(map(str.isdecimal, rest))]
    return [name for name in names if name.lower() in _NO_CLASSES] + (splits if splits[1:] else [])


def unwrapped(root: Path) -> Path:
    """Step into the folders that only wrap the data, as unpacking an archive leaves them."""
    folders, files = children(root)
    if len(folders) != 1 or folders[0].lower() in SPLIT_NAMES or any(map(is_image, files)):
        return root
    inner = root / folders[0]
    if any(map(is_image, children(inner)[1])) or not children(inner)[0]:
        return root
    return inner if inner.is_symlink() else unwrapped(inner)


def _of_batches(walker: Walker, warnings: list[str]) -> _Classes:
    classes = defaultdict[str, list[str]](list)
    for batch in children(walker.root)[0]:
        for name, images in _classes(walker, inside(walker.root, batch), warnings).items():
            classes[name] += images
    return classes


def _without_unsorted(
    root: Path, images: dict[str, _Classes], parts: dict[str, str], warnings: list[str], *, is_certain: bool
) -> dict[str, _Classes]:
    """A later split that has none of the training classes is not sorted into classes, as in `val/images`."""
    trained, kept = images.get("train", {}).keys(), dict(images)
    for split, classes in images.items():
        folder, strangers = parts[split], [name for name in classes if name not in trained]
        if not (trained and strangers):
            continue
        if len(strangers) < len(classes) or (is_certain and strangers[1:]):
            warnings.append(f"These folders in {folder} are classes without training images: {some(strangers)}.")
        elif strangers[1:]:
            raise InputError(
                f"{root / folder} has the folders {some(strangers)}, and none of the training classes, "
                f"{some([*trained])}. If they are those classes or unsorted images, name or sort them as in "
                f"{parts['train']}. If they are classes of their own, use --set layout=splits."
            )
        else:
            del kept[split]
            warnings.append(f"{folder}/{strangers[0]} is no class, so its images are ignored as unlabelled.")
    return kept


def _split_within_classes(classes: _Classes) -> dict[str, _Classes] | None:
    """Read `cat/train/1.jpg` beside `cat/test/2.jpg`, if every image lies so."""
    images: dict[str, _Classes] = defaultdict(lambda: defaultdict(list))
    for name, paths in classes.items():
        for path in paths:
            if not (split := SPLIT_NAMES.get(path.split("/")[1].lower())):
                return None
            images[split][name].append(path)
    return images if "train" in images and len(images) > 1 else None


def _nesting_warnings(root: Path) -> list[str]:
    """Batches, or splits under names of their own, would pass for classes."""
    folders = children(root)[0]
    held = Counter(name for folder in folders for name in children(root / inside(root, folder))[0])
    common = [name for name, count in held.items() if 2 * count > len(folders)]
    if len(common) < 2:
        return []
    return [
        f"The classes are {some(folders)}, though each holds the folders {some(common)}, or some of them. If those are "
        "the classes, use --set layout=batches, or rename the first train, val and test if they are splits. "
        "--set layout=classes confirms the first."
    ]


def _classes(walker: Walker, parent: str, warnings: list[str]) -> _Classes:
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
