"""Telling segmentation masks from photos. Their names make them suspects, and the pixels of a few then decide."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pretune.data.dataset import Reading
from pretune.data.inventory import Inventory
from pretune.data.splits import name_words

_HINTS = ("mask", "seg", "gt", "truth", "label", "annot", "trimap", "matte")
_MASK_WORD = re.compile(r"(?:mask|seg|segmentation|gt|groundtruth|truth|label|annotation|trimap|matte)s?")
_COUNTER = re.compile(r"(?<=[a-zA-Z])[\W_]*\d+(?=\.\w+$)")  # of a photo's several masks, as in 7_mask_2.png
_SUFFIX = re.compile(r"[ _.-]\d*[a-zA-Z][a-zA-Z\d]*$")
_PHOTO_WORDS = ("image", "img", "photo", "rgb", "sat", "raw", "original", "ground", "map")
_JPEG = (".jpg", ".jpeg")
_LOSSLESS = (".png", ".bmp", ".gif", ".tif", ".tiff")
_SAMPLE = 7
_SIDE = 64
_MOST_PIXELS = 50_000_000
# A mask's few values cover most of it, even with soft edges or JPEG's noise.
_FEW_VALUES = 6
_COVERED = 0.75


@dataclass
class _Suspects:
    """Images that may be masks, by the kind of the evidence."""

    paired: list[str] = field(default_factory=list)
    """Named as masks of another image, as `1_mask.png` or `masks/1.png` is."""
    filed: list[str] = field(default_factory=list)
    """In a folder for masks, under names of their own."""
    twins: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """Lossless files that have a JPEG file's name, or any image's name and a suffix, by that suffix."""
    photos: list[str] = field(default_factory=list)
    """The other images of their classes."""

    def add(self, paths: Sequence[str]) -> None:
        """Sort one class's images. What they all have in their paths, as in `with_mask/`, marks none of them."""
        text = "\n".join(paths).lower()
        twins = _twins(paths)
        paired, filed = _marked(paths) if any(hint in text for hint in _HINTS) else (set(), set())
        if suspects := paired | filed | twins.keys():
            self.paired += sorted(paired)
            self.filed += sorted(filed)
            for path in sorted(twins.keys() - paired - filed):
                self.twins[twins[path]].append(path)
            self.photos += [path for path in paths if path not in suspects]

    def masks(self, root: Path) -> set[str]:
        found = self.paired if _are_flat(root, self.paired) else []
        recurring = [paths for suffix, paths in self.twins.items() if paths[1:] or not suffix]
        for unsure in (self.filed, *recurring):
            if are_masks_of(root, unsure, self.photos):
                found = [*found, *unsure]
        return {*found}


def names_masks(name: str) -> bool:
    """Tell whether a folder's, a file's or a column's name could say that it holds masks."""
    return any(map(_MASK_WORD.fullmatch, name_words(name)))


def are_masks_of(root: Path, suspects: Sequence[str], photos: Sequence[str]) -> bool:
    """Among drawings, all of which have few colours, no image stands out as a mask."""
    return bool(photos) and _are_flat(root, suspects) and not _are_flat(root, photos)


def masks_among(root: Path, paths: Sequence[str]) -> set[str]:
    return _suspects([paths]).masks(root)


def without_masks(inventory: Inventory, reading: Reading) -> Inventory:
    if reading.is_literal:
        return inventory
    suspects = _suspects(paths for part in inventory.images.values() for paths in part.values())
    masks = suspects.masks(inventory.root)
    doubtful = [path for path in suspects.paired if path not in masks]
    if doubtful and not any(map(names_masks, inventory.classes)):
        inventory = inventory.warned(
            f"Images that are named like masks but do not look like them are read as photos ({len(doubtful):,}), "
            f"such as {doubtful[0]}. If they are masks, move them away. --set literal=true confirms the photos."
        )
    return inventory.without(masks).noted(masks_note(masks)) if masks else inventory


def masks_note(masks: set[str]) -> str:
    return f"Masks are left out ({len(masks):,}), such as {min(masks)}. If they are photos, use --set literal=true."


def _suspects(classes: Iterable[Sequence[str]]) -> _Suspects:
    suspects = _Suspects()
    for paths in classes:
        suspects.add(paths)
    return suspects


def _twins(paths: Sequence[str]) -> dict[str, str]:
    """Return each with its suffix, which may be empty."""
    stems = {path: path.rpartition(".")[0] for path in paths}
    of_jpegs = {stem for path, stem in stems.items() if path.lower().endswith(_JPEG)}
    of_all, twins = {*stems.values()}, {}
    for path, stem in stems.items():
        if not path.lower().endswith(_LOSSLESS):
            continue
        start = _SUFFIX.sub("", stem)
        if stem in of_jpegs:
            twins[path] = ""
        elif start != stem and start in of_all:
            twins[path] = stem.removeprefix(start)
    return twins


def _marked(paths: Sequence[str]) -> tuple[set[str], set[str]]:
    """Return the images that are named as the masks of others, and the rest of those in folders for masks."""
    folders = {path.rpartition("/")[0] for path in paths}
    steps = {folder: {*folder.split("/")} for folder in folders}
    shared = set.intersection(*steps.values())
    of_masks = {folder for folder in folders if any(map(names_masks, steps[folder] - shared))}
    filed = {path for path in paths if path.rpartition("/")[0] in of_masks}
    hinted = [path for path in paths if any(hint in path.rpartition("/")[2].lower() for hint in _HINTS)]
    marked = filed | {path for path in hinted if names_masks(path.rpartition("/")[2])}
    if not marked:
        return set(), set()
    photos = {_subject(path) for path in paths if path not in marked}
    paired = {path for path in marked if {_subject(path), _subject(_COUNTER.sub("", path))} & photos}
    return paired, filed - paired


def _subject(path: str) -> tuple[str, ...]:
    """Return the words that a photo's name and its mask's have in common."""
    words = name_words(path.rpartition("/")[2].rpartition(".")[0])
    return tuple(word for word in words if word not in _PHOTO_WORDS and not _MASK_WORD.fullmatch(word))


def _are_flat(root: Path, paths: Sequence[str]) -> bool:
    sample = paths[:: len(paths) // _SAMPLE + 1]
    return 2 * sum(_is_flat(root / path) for path in sample) > len(sample)


def _is_flat(file: Path) -> bool:
    import numpy as np
    from PIL import Image

    try:
        with Image.open(file) as image:
            if image.width * image.height > _MOST_PIXELS:
                return False
            pixels = np.asarray(image.resize((_SIDE, _SIDE), Image.Resampling.NEAREST))
    except Exception:  # decoders raise nearly every type on a damaged file, which is named once it is drawn
        return False
    _, counts = np.unique(pixels.reshape(_SIDE**2, -1), axis=0, return_counts=True)
    return bool(np.sort(counts)[-_FEW_VALUES:].sum() >= _COVERED * _SIDE**2)
