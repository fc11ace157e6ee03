"""A folder of class folders, or of splits or batches that hold them, less the folders that are no classes."""

import filecmp
import re
from collections import Counter, defaultdict
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from pretune.data.classes import is_code, tidy
from pretune.data.dataset import Reading
from pretune.data.files import Walker, children, is_image
from pretune.data.inventory import Inventory
from pretune.data.labels import left_out_warning, naming, no_labels, one_spelling
from pretune.data.masks import are_masks_of, masks_note, names_masks, without_masks
from pretune.data.splits import (
    INTO_FOLDERS,
    SPLIT_NAMES,
    UNLABELLED,
    inside,
    name_words,
    repeated_classes,
    split_folders,
    split_in,
)
from pretune.errors import InputError, some

ByClass = dict[str, list[str]]
_SAMPLE = 5
_OF_PHOTOS = re.compile(r"(?i)(jpeg)?(image|img|photo|picture)s?|data|labell?ed|annotated|sorted")
_INITIALS = re.compile(r"(?i)([^\W\d_])(?:-([^\W\d_]))?")

_NO_CLASSES = {"images", "imgs", "masks", "annotations", "labels", "jpegimages", "thumbnails"}


@dataclass
class ClassFolders:
    """Lists class folders under a root, and remembers what it left out."""

    root: Path
    reading: Reading
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    unlabelled: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.walker = Walker(self.root)

    def within(self, parent: str, but: Collection[str] = ()) -> ByClass:
        """Return the images of each class in a folder, by their paths from the root."""
        prefix = f"{parent}/" if parent else ""
        every = self._images_by_folder(prefix, but)
        found = self._without_masks(self._without_unlabelled(prefix, every))
        if not self.reading.is_literal and self.reading.layout != "classes":
            found = self._without_repeats(prefix, found)
            if self._are_initials(prefix, found):
                self.notes.append(
                    "The folders that are named by initials only hold the class folders. If the letters are the "
                    "classes, use --set literal=true."
                )
                return self.within_each([prefix + folder for folder in found])
        if len(found) == 1 < len(every) and self._holds_the_classes(prefix + min(found)):
            return self.within(inside(self.root, prefix + min(found)))
        classes = defaultdict[str, list[str]](list)
        for folder, images in found.items():
            classes[tidy(folder)] += images
        return classes

    def within_each(self, parents: list[str]) -> ByClass:
        classes = defaultdict[str, list[str]](list)
        for parent in parents:
            for name, images in self.within(parent).items():
                classes[name] += images
        return classes

    def _images_by_folder(self, prefix: str, but: Collection[str]) -> ByClass:
        folders, files = children(self.root / prefix)
        if loose := [prefix + name for name in files if is_image(name)]:
            self.warnings.append(f"Images that lie in no class folder are ignored: {some(loose)}.")
            self.unlabelled.update(loose)
        for folder in folders:
            if any(0xD800 <= ord(letter) <= 0xDFFF for letter in folder):
                raise InputError(f"The name of the folder {prefix + folder!a} in {self.root} is not UTF-8. Rename it.")
        above = ((self.root / prefix).resolve(),)
        found = {folder: self.walker.images(prefix + folder, above) for folder in folders if folder not in but}
        if empty := [prefix + folder for folder, images in found.items() if not images]:
            self.warnings.append(f"Folders without images are ignored: {some(empty)}.")
        return {folder: images for folder, images in found.items() if images}

    def _without_unlabelled(self, prefix: str, found: ByClass) -> ByClass:
        if missing := no_labels(found, self.reading):
            images = [image for folder in missing for image in found[folder]]
            self.unlabelled.update(images)
            where = f"The images in {some([prefix + folder for folder in sorted(missing)])} ({len(images):,})"
            self.warnings.append(left_out_warning(where, missing))
        return {folder: images for folder, images in found.items() if folder not in missing}

    def _without_masks(self, found: ByClass) -> ByClass:
        suspects = [folder for folder in found if names_masks(folder) and not self.reading.keeps(folder)]
        photos = [image for folder, images in found.items() if folder not in suspects for image in images]
        of_masks = [folder for folder in suspects if are_masks_of(self.root, found[folder], photos)]
        if of_masks:
            self.notes.append(masks_note({image for folder in of_masks for image in found[folder]}))
        return {folder: images for folder, images in found.items() if folder not in of_masks}

    def _without_repeats(self, prefix: str, found: ByClass) -> ByClass:
        """An archive often holds the whole set once more, beside the class folders."""
        nesting = [folder for folder, images in found.items() if _lie_deeper(prefix + folder, images[-1:])]
        held = {folder: repeated_classes(self.root, prefix + folder, found) for folder in nesting}
        held |= self._copies(found)
        repeating = {folder for folder in held if held[folder] and not any(map(held.get, held[folder]))}
        left_out = sorted(folder for folder in repeating if not self.reading.keeps(folder))
        for folder in left_out:
            self.warnings.append(
                f"{prefix}{folder} is left out, since it holds the classes {some(held[folder])} again. If its images "
                "are no copies, move them into the class folders, or call it val or test if it is a split. If it is a "
                f"class, name it, as in {naming(folder)}."
            )
        return {folder: images for folder, images in found.items() if folder not in left_out}

    def _copies(self, found: ByClass) -> dict[str, list[str]]:
        """Return the folder, such as `all`, that has the files of all the others, with those others."""
        largest = max(found, key=lambda folder: len(found[folder]), default="")
        others = [folder for folder in found if folder != largest]
        if not others[1:] or len(found[largest]) < sum(len(found[folder]) for folder in others):
            return {}
        by_name = {PurePosixPath(image).name: image for image in found[largest]}
        images = [image for folder in others for image in found[folder]]
        twins = {by_name.get(PurePosixPath(image).name, ""): image for image in images}
        if "" in twins or len(twins) < len(images):
            return {}
        sample = [*twins.items()][:: len(twins) // _SAMPLE + 1]
        with suppress(OSError):
            if all(filecmp.cmp(self.root / one, self.root / other) for one, other in sample):
                return {largest: others}
        return {}

    def _are_initials(self, prefix: str, found: ByClass) -> bool:
        """Tell `a/abbey` and `b/beach`, or `a-m/abbey`, from classes that are letters."""
        for folder, images in found.items():
            letters = _INITIALS.fullmatch(folder.lower())
            if not letters or self.reading.keeps(folder) or not _lie_deeper(prefix + folder, images):
                return False
            for name in children(self.root / prefix / folder)[0]:
                word = next(iter(name_words(name)), "")
                if len(word) < 2 or not letters[1] <= word[0] <= (letters[2] or letters[1]):
                    return False
        return bool(found)

    def _holds_the_classes(self, folder: str) -> bool:
        """Tell `images/cat` beside `masks/cat`, or `labelled/cat` beside `unlabelled`."""
        folders, files = children(self.root / inside(self.root, folder))
        has_splits = sum(name.lower() in SPLIT_NAMES for name in folders) > 1
        is_for_photos = _OF_PHOTOS.fullmatch(folder.rpartition("/")[2])
        return bool(is_for_photos and folders[1:] and not has_splits and not any(map(is_image, files)))


def _lie_deeper(folder: str, images: list[str]) -> bool:
    return all("/" in image[len(folder) + 1 :] for image in images)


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
