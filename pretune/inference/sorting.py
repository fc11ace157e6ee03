"""Putting each image into the folder of its predicted class. No file is ever replaced, moved or changed."""

import hashlib
import os
import re
import shutil
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import count
from pathlib import Path
from unicodedata import normalize

from pretune.errors import InputError
from pretune.inference.predictions import Prediction

USUAL_CONFIDENCE = 0.6

APART = "unsorted"
"""`--data` takes no folder of this name for a class."""
UNKNOWN, DOUBTFUL = f"{APART}/unknown", f"{APART}/doubtful"

# What some system does not allow in a folder's name, or would hide it for.
_FORBIDDEN = re.compile(r'[\x00-\x1f<>:"/\\|?*]|^\.|[. ]$')
_DEVICE = re.compile(r"(?i)(con|prn|aux|nul|com\d|lpt\d)(\..*)?")
_LONGEST_NAME = 200  # bytes


class Sorter:
    """Leaves an image alone if the folder had it at the start, wherever the user has moved it since."""

    def __init__(
        self, folder: Path, names: list[str], least_confidence: float, *, links: bool, sources: Iterable[Path] = ()
    ) -> None:
        """Those of the `sources` that lie in the folder, beside its classes, are yet to be sorted."""
        if not 0 <= least_confidence <= 1:
            raise InputError(f"--min-confidence is {least_confidence:g}, but it runs from 0 to 1. For 80%, give 0.8.")
        if os.path.lexists(folder) and not folder.is_dir():
            raise InputError(f"{folder} is not a folder. Give another place to --sort-into.")
        self._folder, self._least_confidence, self._links = folder, least_confidence, links
        self._class_folders = folder_names(names)
        self._held = defaultdict[int, list[Path]](list)
        """The folder's files by their sizes."""
        inside, places = (
            {each for each in sources if each.is_relative_to(folder)},
            {APART, *self._class_folders.values()},
        )
        for file in filter(Path.is_file, folder.rglob("[!.]*")):
            is_sorted = file.relative_to(folder).parts[0] in places
            if is_sorted or inside.isdisjoint([file, *file.parents]):
                self._held[file.stat().st_size].append(file)
        self._digests_of_size = cache(lambda size: {*map(_digest, self._held[size])})
        self.placed = Counter[str]()
        """How many images went into each folder."""
        self.already_there = 0

    def passing(self, rows: Iterable[tuple[str, Prediction]]) -> Iterator[tuple[str, Prediction]]:
        """Sort each image as its row goes by."""
        for image, prediction in rows:
            try:
                self._sort(Path(image), prediction)
            except OSError as error:
                remedy = "leave --link out" if self._links else "check that it has room"
                raise OSError(
                    f"{image} cannot be put into {self._folder}: {error.strerror}. Check its permissions, or {remedy}. "
                    "The same command then goes on."
                ) from error
            yield image, prediction

    def _sort(self, image: Path, prediction: Prediction) -> None:
        digests = self._digests_of_size(image.stat().st_size)
        if digests and _digest(image) in digests:
            self.already_there += 1
            return
        place = counted = self._class_folders[prediction.label]
        if prediction.unknown:
            place = counted = UNKNOWN
        elif prediction.confidence < self._least_confidence:
            place, counted = f"{DOUBTFUL}/{place}", DOUBTFUL
        (folder := self._folder / place).mkdir(parents=True, exist_ok=True)
        (_link if self._links else _copy)(image, folder)
        self.placed[counted] += 1


def folder_names(classes: list[str]) -> dict[str, str]:
    """Return a name for each that is safe on every system, and differs from the others in any letter case."""
    names, taken = {}, {APART}
    for name in classes:
        safe = _FORBIDDEN.sub("_", name.encode(errors="replace")[:_LONGEST_NAME].decode(errors="ignore"))
        safe = f"_{safe}" if _DEVICE.fullmatch(safe) else safe
        names[name] = next(each for each in _numbered(safe) if normalize("NFC", each).casefold() not in taken)
        taken.add(normalize("NFC", names[name]).casefold())
    return names


def _numbered(stem: str, ending: str = "") -> Iterator[str]:
    return (f"{stem}{ending}" if number == 1 else f"{stem}-{number}{ending}" for number in count(1))


def _link(image: Path, folder: Path) -> None:
    for name in _numbered(image.stem, image.suffix):
        try:
            (folder / name).symlink_to(image.resolve())
        except FileExistsError:
            continue
        return


def _copy(image: Path, folder: Path) -> None:
    """The copy is whole before it gets a name that shows, so that a kill leaves no half image."""
    partial = folder / f".image.{os.getpid()}.partial"
    try:
        shutil.copyfile(image, partial)
        os.utime(partial, ns=(image.stat().st_atime_ns, image.stat().st_mtime_ns))
        for name in _numbered(image.stem, image.suffix):
            try:
                (folder / name).touch(exist_ok=False)
            except FileExistsError:
                continue
            partial.replace(folder / name)
            return
    finally:
        partial.unlink(missing_ok=True)


def _digest(file: Path) -> bytes:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").digest()
