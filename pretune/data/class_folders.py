"""The class folders in one folder, less those that are no classes."""

import filecmp
import re
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from pretune.data.classes import tidy
from pretune.data.files import Walker, children, is_image
from pretune.data.masks import are_masks_of, masks_note, names_masks
from pretune.data.reading import Reading
from pretune.data.split_folders import inside, repeated_classes
from pretune.data.split_names import SPLIT_NAMES, name_words
from pretune.data.unlabelled import left_out_warning, naming, no_labels
from pretune.errors import InputError, some

ByClass = dict[str, list[str]]
_SAMPLE = 5
_OF_PHOTOS = re.compile(r"(?i)(jpeg)?(image|img|photo|picture)s?|data|labell?ed|annotated|sorted")
_INITIALS = re.compile(r"(?i)([^\W\d_])(?:-([^\W\d_]))?")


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
