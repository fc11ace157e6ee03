"""A folder of class folders, or of splits or batches that hold them."""

from collections import Counter, defaultdict
from pathlib import Path

from pretune.data.class_folders import ByClass, ClassFolders
from pretune.data.classes import is_code
from pretune.data.files import Walker, children, is_image
from pretune.data.inventory import Inventory
from pretune.data.masks import without_masks
from pretune.data.reading import Reading
from pretune.data.split_folders import INTO_FOLDERS, inside, split_folders
from pretune.data.split_names import SPLIT_NAMES, UNLABELLED, name_words, split_in
from pretune.data.unlabelled import no_labels
from pretune.data.whole_numbers import one_spelling
from pretune.errors import InputError, some

_NO_CLASSES = {"images", "imgs", "masks", "annotations", "labels", "jpegimages", "thumbnails"}


def read_folders(root: Path, reading: Reading) -> Inventory:
    found = ClassFolders(root, reading)
    parts = {} if reading.layout in ("classes", "batches") else split_folders(root, reading, found.warnings)
    if reading.layout == "batches":
        images = {"train": found.within_each([inside(root, batch) for batch in children(root)[0]])}
    elif parts:
        images = _without_unsorted(found, _of_splits(found, parts), parts)
    else:
        images = {"train": found.within("")}
        if reading.layout == "auto":
            images = _split_within_classes(images["train"]) or images
    warnings = [*found.warnings, *found.walker.warnings()]
    inventory = Inventory(root, images, warnings, [*dict.fromkeys(found.notes)], unlabelled=frozenset(found.unlabelled))
    inventory = without_masks(inventory.renamed(one_spelling(inventory.classes, reading)), reading)
    if len(inventory.classes) < 2:
        raise _too_few_classes(inventory)
    if reading.layout != "auto":
        return inventory
    if "train" in parts or len(images) == 1:
        inventory = inventory.warned(*_nesting_warnings(inventory, parts.get("train", [""])[0]))
    if odd := [name for name in _doubtful(inventory.classes) if name not in reading.named]:
        return inventory.warned(
            f"These folders are taken for classes, and may be none: {some(odd)}. If so, move them away."
        )
    return inventory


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


def _too_few_classes(inventory: Inventory) -> InputError:
    root, classes = inventory.root, inventory.classes
    found = f"only one class, '{classes[0]}'" if classes else "no class folder with images"
    holders = [root / name for name in classes if (root / name).is_dir() and children(root / name)[0][1:]]
    remedy = f"If the classes are in {holders[0]}, give that folder as the data." if holders else INTO_FOLDERS
    cause = f"{root} has {found}, and at least two are needed. {remedy}"
    return InputError(" ".join([cause, *inventory.warnings, *inventory.notes]))


def _of_splits(found: ClassFolders, parts: dict[str, list[str]]) -> dict[str, ByClass]:
    tops = {folder.partition("/")[0] for folders in parts.values() for folder in folders}
    if "" in tops:  # the training classes lie beside the other splits
        later = {split: found.within_each(folders) for split, folders in parts.items() if split != "train"}
        return {"train": found.within("", but=tops), **later}
    others = [name for name in children(found.root)[0] if name not in tops]
    for name in {*no_labels(others, found.reading), *(name for name in others if split_in(name)[0] == UNLABELLED)}:
        found.unlabelled.update(Walker(found.root).images(name))
    return {split: found.within_each(folders) for split, folders in parts.items()}


def _without_unsorted(
    found: ClassFolders, images: dict[str, ByClass], parts: dict[str, list[str]]
) -> dict[str, ByClass]:
    """A later split that has none of the training classes is not sorted into classes, as in `val/images`."""
    trained, kept = images.get("train", {}).keys(), dict(images)
    for split, classes in images.items():
        folder, strangers = parts[split][0], [name for name in classes if name not in trained]
        if not (trained and strangers):
            continue
        if len(strangers) < len(classes) or (found.reading.layout == "splits" and strangers[1:]):
            found.warnings.append(f"These folders in {folder} are classes without training images: {some(strangers)}.")
        elif strangers[1:]:
            raise InputError(
                f"{found.root / folder} has the folders {some(strangers)}, and none of the training classes, "
                f"{some([*trained])}. If they are those classes or unsorted images, name or sort them as in "
                f"{parts['train'][0]}. If they are classes of their own, use --set layout=splits."
            )
        else:
            found.unlabelled.update(kept.pop(split)[strangers[0]])
            found.warnings.append(f"{folder}/{strangers[0]} is no class, so its images are ignored as unlabelled.")
    return kept


def _split_within_classes(classes: ByClass) -> dict[str, ByClass] | None:
    """Read `cat/train/1.jpg` beside `cat/test/2.jpg`, if every image lies so."""
    images: dict[str, ByClass] = defaultdict(lambda: defaultdict(list))
    for name, paths in classes.items():
        for path in paths:
            if not (split := SPLIT_NAMES.get(path.split("/")[1].lower())):
                return None
            images[split][name].append(path)
    return images if "train" in images and len(images) > 1 else None


def _nesting_warnings(inventory: Inventory, parent: str) -> list[str]:
    """Batches, initials, or splits under names of their own, would pass for classes."""
    root, classes = inventory.root / parent, inventory.images.get("train", {})
    folders = [name for name in children(root)[0] if name in classes]
    held = Counter(name for folder in folders for name in children(root / inside(root, folder))[0])
    if len(held) < 2:
        return []
    with_photos = {path.rpartition("/")[0] for paths in classes.values() for path in paths}
    used = {name for folder in with_photos for name in folder.split("/")}
    inner = [name for name in held if name in used]
    if not all(len(name) == 1 and name.isalpha() for name in folders):
        inner = [name for name in inner if 2 * held[name] > len(folders)]
    if len(inner) < 2:
        return []
    doubt = f"The classes are {some(folders)}, though each holds the folders {some(inner)}, or some of them."
    if parent:
        return [
            f"{doubt} If those are the classes, move them up into their splits. --set layout=splits confirms the first."
        ]
    return [
        f"{doubt} If those are the classes, use --set layout=batches, or rename the first train, val and test if they "
        "are splits. --set layout=classes confirms the first."
    ]
