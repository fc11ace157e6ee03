"""Finding image and label files without opening them, under any spelling of their names."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from posixpath import normpath
from unicodedata import normalize
from urllib.parse import unquote

from pretune.data import formats
from pretune.errors import InputError

JSON_LINES = (".jsonl", ".ndjson")
TABLES = (".csv", ".tsv", *JSON_LINES)
DOCUMENTS = (".json", ".xml", ".manifest", ".labels", ".lst")
"""Like `.txt`, these are read if they hold a table, though they often hold something else."""
SPREADSHEETS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
_OF_ARRAYS = (".parquet", ".arrow", ".feather", ".mat", ".npy", ".npz", ".pkl", ".h5", ".rds", ".rdata", ".tfrecord")
_OTHERS = (".db", ".ddb", ".sqlite", ".yaml", ".yml", ".names", ".tab", ".dat", ".csv.gz", ".csv.zip", ".json.gz")
_ENDINGS = (*TABLES, ".txt", *DOCUMENTS, *SPREADSHEETS, *_OF_ARRAYS, *_OTHERS)
_PROSE = re.compile(r"(?i)(read_?me|licen[sc]e|copying|copyright|citation|changelog|notice|requirements)(?![a-z])|~\$")
_LONGEST_HEADER = 10_000
_FOLDERS = re.compile(r"(?i)(annotation|label|list|split|table|csv|manifest)s?|meta(data)?|ground.?truth")

_IMAGES = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".ppm", ".pgm", ".avif")
_VIDEOS = (".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg")
ENDINGS = _IMAGES + formats.ENDINGS + _VIDEOS
DEFAULT_FRAMES = 8
_CLUTTER = ("__macosx", "thumbs.db", "desktop.ini", "@eadir")


def is_label_file(name: str) -> bool:
    return name.lower().endswith(_ENDINGS) and not _PROSE.match(name)


def holds_label_files(folder: str) -> bool:
    return bool(_FOLDERS.fullmatch(folder))


def is_of_a_report(file: Path) -> bool:
    """A report's table of suspected labels lists paths and labels, which the user may have mended since."""
    with suppress(OSError), file.open("rb") as opened:
        return opened.readline(_LONGEST_HEADER).rstrip().endswith(b",select_on")
    return False


def is_image(name: str) -> bool:
    """A video counts as an image wherever the two need no telling apart."""
    return name.lower().endswith(ENDINGS)


def is_video(name: str) -> bool:
    return name.lower().endswith(_VIDEOS)


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _CLUTTER


def lies_in(folder: Path, path: str) -> bool:
    """Unlike Path's, this test takes an overlong name or a folder without permission for a miss."""
    return os.path.isfile(folder / path)  # noqa: PTH113


def written_path(text: str) -> str:
    """Return a path from a table or a split file in one spelling, whichever system wrote it."""
    return normpath(text.strip().replace("\\", "/"))


def children(folder: Path) -> tuple[list[str], list[str]]:
    """Return the sorted names of a folder's folders and of its files, less the hidden ones and systems' clutter."""
    folders: list[str] = []
    files: list[str] = []
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if not is_clutter(entry.name):
                    (folders if _is_folder(entry) else files).append(entry.name)
    except OSError as error:
        raise InputError(f"{folder} cannot be listed: {error.strerror}. Check its path and permissions.") from error
    return sorted(folders), sorted(files)


def _is_folder(entry: os.DirEntry[str]) -> bool:
    """A link that points at itself is a broken file, and no fault of its folder's."""
    try:
        return entry.is_dir()
    except OSError:
        return False


@dataclass
class Walker:
    """Lists images under a root, and remembers the files that it passed over."""

    root: Path
    passed_over: list[str] = field(default_factory=list)
    """Label files are not among them, since nobody would take those for pictures."""

    def images(self, folder: str, above: tuple[Path, ...] = ()) -> list[str]:
        """Return the paths from the root of all the images in a folder, at any depth."""
        real = (self.root / folder).resolve()
        if any(each.is_relative_to(real) for each in above):
            return []  # a link that leads back up
        folders, files = children(self.root / folder)
        self.passed_over += [f"{folder}/{name}" for name in files if not (_is_taken(name) or is_label_file(name))]
        found = [f"{folder}/{name}" for name in files if _is_taken(name)]
        for name in folders:
            found += self.images(f"{folder}/{name}", (*above, real))
        return found

    def warnings(self) -> list[str]:
        warnings = []
        if photos := [name for name in self.passed_over if is_image(name)]:
            warnings.append(f"HEIC photos are ignored ({len(photos):,}), such as {photos[0]}. {formats.REMEDY}.")
        if others := [name for name in self.passed_over if not is_image(name)]:
            endings = Counter(Path(name).suffix.lower() or "no ending" for name in others)
            counts = ", ".join(f"{ending}: {count}" for ending, count in endings.most_common(5))
            warnings.append(
                f"Files that are not named as images are ignored ({counts}), such as {others[0]}. "
                "If they are pictures, save them as JPEG, PNG, WebP, BMP or TIFF."
            )
        return warnings


def _is_taken(name: str) -> bool:
    return is_image(name) and (formats.is_readable() or not name.lower().endswith(formats.ENDINGS))


def image_root(listing: Path, images: Sequence[str], usual: Path | None = None, home: Path | None = None) -> Path:
    """Find where a file's paths start: in its `home`, which is beside it, or in one folder there, such as `2750`."""
    home = home or listing.parent
    sample = images[:: max(1, len(images) // 20)]
    expected = [*([usual] if usual else []), home]
    folders = [*expected, *(home / name for name in children(home)[0])]
    spellings = [{image, normalize("NFC", image), normalize("NFD", image)} for image in sample]
    found = {
        folder: {at for at, own in enumerate(spellings) if any(lies_in(folder, each) for each in own)}
        for folder in folders
    }
    most = max(map(len, found.values()))
    best = [folder for folder in found if len(found[folder]) == most]
    if best[0] not in expected and len({folder.resolve() for folder in best}) > 1:
        if not found[best[0]] & found[best[1]]:  # they are spread over the folders, rather than copied
            return home
        raise InputError(
            f"The images that {listing.name} lists are in both {best[0]} and {best[1]}. "
            f"Move {listing.name} into the folder that you mean, and give it there as the data."
        )
    return best[0]


@dataclass
class Speller:
    """Spells paths from a root as the disk does. Each folder is listed once."""

    root: Path
    _folders: dict[str, str] = field(default_factory=dict)
    _names: dict[str, set[str]] = field(default_factory=dict)
    _by_key: dict[str, dict[str, list[str]]] = field(default_factory=dict)

    def on_disk(self, path: str) -> str:
        """A path that leads to a file as it is, or to none in any spelling, stays as it is."""
        found = self._find(path) or self._find(written_path(unquote(path))) or path
        return path if found == path or lies_in(self.root, path) else found

    def _find(self, path: str) -> str | None:
        name = path.rpartition("/")[2]
        folder = self._folder(path.removesuffix(name))
        if name in self._listed(folder):
            return folder + name
        alike = self._alike(folder).get(_key(name), [])
        return folder + alike[0] if len(alike) == 1 else None

    def _folder(self, written: str) -> str:
        """A folder's path is empty, or ends with a slash."""
        if written not in self._folders:
            is_there = not written.strip("/") or os.path.isdir(self.root / written)  # noqa: PTH112
            found = None if is_there else self._find(written.rstrip("/"))
            self._folders[written] = f"{found}/" if found else written
        return self._folders[written]

    def _listed(self, folder: str) -> set[str]:
        if folder not in self._names:
            try:
                self._names[folder] = {*os.listdir(self.root / folder)}  # noqa: PTH208
            except (OSError, ValueError):  # its files are named as missing once they are opened
                self._names[folder] = set()
        return self._names[folder]

    def _alike(self, folder: str) -> dict[str, list[str]]:
        if folder not in self._by_key:
            self._by_key[folder] = {}
            for name in self._listed(folder):
                self._by_key[folder].setdefault(_key(name), []).append(name)
        return self._by_key[folder]


def _key(name: str) -> str:
    return normalize("NFC", unquote(name)).casefold()
