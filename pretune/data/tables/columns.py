"""Which of a table's columns hold the paths, where those images lie, and what the other columns hold.

An export may give a server's paths, bare file names, or ids without endings.
"""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize
from urllib.parse import unquote

from pretune.data.dataset import Reading, advice
from pretune.data.files import (
    Speller,
    children,
    holds_label_files,
    image_root,
    is_clutter,
    is_image,
    lies_in,
    written_path,
)
from pretune.data.labels import NO_VALUES
from pretune.data.masks import masks_among, names_masks
from pretune.data.splits import split_in
from pretune.data.tables.documents import key_of, ranked
from pretune.data.tables.grid import Grid, NoLabelsError
from pretune.errors import InputError, some

_DEEPEST = 5
_PATH_SAMPLE = 20
_UPLOAD_MARK = re.compile(r"(?<=/)[0-9a-f]{8}-(?=[^/]+$)")

Located = tuple[Path, list[list[str]]]
"""A root, and from there the files that each row could mean. A file that is nowhere keeps its path."""

_FOLDER_SAMPLE = 20

YES, NO = {"1", "1.0", "true", "yes", "y", "t"}, {"0", "0.0", "false", "no", "n", "f", ""}
_SAMPLE = 200


class Wanted(NamedTuple):
    """What a row says of its image."""

    path: str
    label: str
    split: str
    group: str = ""


def locate(table: Path, rows: Sequence[Wanted]) -> Located:
    """Look from the table's folder, and failing that from the folder above."""
    root, places = _locate_in(table.parent, table, rows)
    sample = slice(None, None, len(rows) // _PATH_SAMPLE + 1)
    found = [files for files in places[sample] if lies_in(root, files[0])]
    above = _above(table)
    if not found and home_of(table) == above:
        return _locate_in(above, table, rows)
    certain = sum(len(files) == 1 for files in found)
    if certain < len(rows[sample]):
        speller = Speller(above)
        if sum(lies_in(above, speller.on_disk(row.path)) for row in rows[sample]) > certain:
            return above, [[speller.on_disk(row.path)] for row in rows]
    return root, places


def home_of(table: Path) -> Path:
    """Return the folder to search for a table's images. One such as `annotations` belongs to the folder above."""
    return _above(table) if holds_label_files(table.absolute().parent.name) else table.parent


def _above(table: Path) -> Path:
    return Path(os.path.normpath(table.parent / os.pardir))


def _locate_in(home: Path, table: Path, rows: Sequence[Wanted]) -> Located:
    paths = [row.path for row in rows]
    is_bare = not any("/" in path for path in paths)
    # One name stands for several images, so no one folder has them.
    if is_bare and len(set(paths)) < len({(row.path, row.label, row.split) for row in rows}):
        return home, _or_else(_by_name(home, rows), paths)
    root = image_root(table, paths, _own_folder(home, rows), home)
    if is_bare:
        return _of_bare_names(home, root, rows)
    spelt = _spelt(root, paths)
    if not any(lies_in(root, path) for path in spelt[:: max(1, len(paths) // _PATH_SAMPLE)]):
        return home, _or_else(_by_name(home, rows), paths)
    lost = [row for row in rows if not is_image(row.path) and not lies_in(root, row.path)]
    places = dict(zip(lost, _by_name(root, lost), strict=True)) if lost else {}
    return root, [places.get(row) or [path] for row, path in zip(rows, spelt, strict=True)]


def _of_bare_names(home: Path, root: Path, rows: Sequence[Wanted]) -> Located:
    """A few missing files are no reason to leave the `root`, if it has the others."""
    paths = [row.path for row in rows]
    held = sum(lies_in(root, path) for path in paths)
    if held == len(paths):
        return root, [[path] for path in paths]
    found = _by_name(home, rows)
    unique = sum(len(files) == 1 for files in found)
    spelt = _spelt(root, paths)
    respelt = held + sum(new != old for new, old in zip(spelt, paths, strict=True))
    if 2 * respelt > len(paths) and (unique <= held or unique < respelt):
        return root, [[path] for path in spelt]
    return home, _or_else(found, paths)


def _spelt(root: Path, paths: list[str]) -> list[str]:
    speller = Speller(root)
    return [speller.on_disk(path) if is_image(path) else path for path in paths]


def _or_else(found: list[list[str]], paths: list[str]) -> list[list[str]]:
    return [files or [path] for files, path in zip(found, paths, strict=True)]


def _own_folder(home: Path, rows: Sequence[Wanted]) -> Path | None:
    """The folders of two splits may hold the same names."""
    splits = {row.split for row in rows}
    own = "train" if "train" in splits else min(splits)
    folders = [name for name in children(home)[0] if split_in(name)[0] == own]
    return home / folders[0] if len(folders) == 1 and not lies_in(home, rows[0].path) else None


def _by_name(root: Path, rows: Sequence[Wanted]) -> list[list[str]]:
    """Return at most two files for each row."""
    index = names_index(root)
    tails = [_longest_tail(row.path, index) for row in rows]
    # A missing file must not be taken for its namesake in another folder, so what tells some apart holds for all.
    depths = Counter(tail.count("/") for tail in tails if tail)
    usual = max(depths, key=depths.__getitem__, default=0)
    found = [index[tail] if tail and tail.count("/") >= usual else [] for tail in tails]
    found = _narrowed(found, [row.split for row in rows], _splits)
    found = _narrowed(found, ["train"] * len(rows), _splits)
    found = _narrowed(found, [row.label for row in rows], _folders)
    return [files[:2] for files in _without_masks(root, found)]


def _without_masks(root: Path, found: list[list[str]]) -> list[list[str]]:
    """A photo's namesake is often its mask."""
    shared = {id(files): files for files in found if files[1:]}
    masks = masks_among(root, [file for files in shared.values() for file in files]) if shared else set()
    photos = {key: [file for file in files if file not in masks] for key, files in shared.items()}
    return [photos.get(id(files)) or files for files in found]


def _narrowed(found: list[list[str]], wanted: list[str], marks: Callable[[str], set[str]]) -> list[list[str]]:
    """Keep the files with each row's wanted mark, if there are namesakes and nearly every row has such a file."""
    if not any(len(files) > 1 for files in found):
        return found
    # Rows of one name share their list, which may have a file in each of thousands of folders. It is sorted once.
    marked = defaultdict[tuple[int, str], list[str]](list)
    for files in {id(files): files for files in found}.values():
        for file in files:
            for mark in marks(file):
                marked[id(files), mark].append(file)
    kept = [marked[id(files), mark] for files, mark in zip(found, wanted, strict=True)]
    return kept if sum(map(bool, kept)) >= 0.9 * sum(map(bool, found)) else found


def names_index(root: Path) -> dict[str, list[str]]:
    """Return the images' paths from the root by each tail of those paths, with and without the ending."""
    index = defaultdict[str, list[str]](list)
    for folder, folders, files in os.walk(root, followlinks=True):
        steps = Path(folder).relative_to(root).parts
        folders[:] = sorted(name for name in folders if not is_clutter(name) and len(steps) < _DEEPEST)
        for name in sorted(name for name in files if is_image(name) and not is_clutter(name)):
            file = "/".join((*steps, name))
            for tail in {*_tails(file), *_tails(unquote(file))} if "%" in file else _tails(file):
                index[tail].append(file)
                index[tail.rpartition(".")[0]].append(file)
    return index


def tail_depth(path: str, index: dict[str, list[str]]) -> int:
    """Return how many of a path's folders lie above some image of its name."""
    return _longest_tail(path, index).count("/")


def _longest_tail(path: str, index: dict[str, list[str]]) -> str:
    """An annotation tool may write the path as a URL does, and put a mark of its own before an upload's name."""
    if path in index:
        return path
    unquoted = written_path(unquote(path.replace("?d=", "/").partition("?")[0]))
    found = max((_known_tail(each, index) for each in dict.fromkeys((path, unquoted))), key=len)
    return found or _known_tail(_UPLOAD_MARK.sub("", unquoted), index)


def _known_tail(path: str, index: dict[str, list[str]]) -> str:
    return next((tail for tail in _tails(path) if tail in index), "")


def _tails(path: str) -> list[str]:
    """Return `a/b/c`, `b/c` and `c`."""
    parts = normalize("NFC", path).split("/")[-_DEEPEST - 1 :]
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _folders(file: str) -> set[str]:
    return {*file.split("/")[:-1]}


def _splits(file: str) -> set[str]:
    return {split for folder in _folders(file) if (split := split_in(folder)[0])}


def locate_rows(grid: Grid, rows: dict[int, Wanted]) -> Located:
    """Where the paths alone do not tell the images apart, put the folders from another column before them."""
    try:
        located = locate(grid.file, [*rows.values()])
    except InputError:  # several folders have all these names
        if joined := _with_folders(grid, rows):
            return locate_rows(grid, joined)
        raise
    root, places = located
    is_lost = not any(lies_in(root, files[0]) for files in places[:: len(places) // _FOLDER_SAMPLE + 1])
    if (is_lost or _distinct(places) < len(rows)) and (joined := _with_folders(grid, rows)):
        other = locate_rows(grid, joined)
        if is_lost or _distinct(other[1]) > _distinct(places):
            return other
    return located


def _distinct(places: list[list[str]]) -> int:
    return len({files[0] for files in places if len(files) == 1})


def _with_folders(grid: Grid, rows: dict[int, Wanted]) -> dict[int, Wanted] | None:
    """The disk tells which column that is, whatever its heading."""
    if grid.width < 2:
        return None
    home = home_of(grid.file)
    index = names_index(home)
    for column in map(grid.column, range(grid.width)):
        filled = [at for at in rows if column[at]]
        sample = filled[:: len(filled) // _FOLDER_SAMPLE + 1]
        if 2 * sum(_leads_to(column[at], rows[at].path, home, index) for at in sample) > len(sample):
            return {at: row._replace(path=_joined(column[at], row.path)) for at, row in rows.items()}
    return None


def _leads_to(folder: str, path: str, home: Path, index: dict[str, list[str]]) -> bool:
    joined = _joined(folder, path)
    if tail_depth(joined, index) > path.count("/"):
        return True
    return lies_in(home, joined) and not lies_in(home, path)


def _joined(folder: str, path: str) -> str:
    return written_path(f"{folder}/{path}") if folder else path


class NoGroupsError(InputError):
    """A table lacks the column that `columns.group` names."""


@dataclass
class Columns:
    """A table's columns, each of which is taken for one purpose at most."""

    grid: Grid
    reading: Reading

    def __post_init__(self) -> None:
        self.free: list[int] = [at for at in range(self.grid.width) if at not in self.grid.opened]
        self.warnings: list[str] = []
        self.notes: list[str] = []
        self._values: dict[int, set[str]] = {}

    def values(self, index: int) -> set[str]:
        """Return a column's distinct values in lower case. However a missing one is written, it is empty here."""
        if index not in self._values:
            cells = set(self.grid.column(index))
            missing = {cell for cell in cells if cell.lower() in NO_VALUES or cell == "None"}
            missing = {cell for cell in missing if not self.reading.keeps(cell)}
            self._values[index] = {"" if cell in missing else cell.lower() for cell in cells}
        return self._values[index]

    def is_numeric(self, index: int) -> bool:
        return all(re.fullmatch(r"[-+]?[\d.,]*", value) for value in self.values(index))

    def take(self, index: int) -> list[str]:
        self.free = [at for at in self.free if at != index]
        return self.grid.column(index)

    def given(self, role: str, typed: str) -> int:
        """Return the column that a setting names. A value in a record goes by its last key too."""
        header = self.grid.header
        exact = [at for at, heading in enumerate(header) if heading == typed]
        loose = [at for at, heading in enumerate(header) if key_of(heading) == key_of(typed)]
        inner = [at for at, heading in enumerate(header) if heading.endswith(f".{typed}")]
        numbered = [int(typed) - 1] if typed.isdecimal() and 1 <= int(typed) <= self.grid.width else []
        if not (found := exact or loose or numbered or inner):
            kind = NoGroupsError if role == "group" else InputError
            raise kind(
                f"{self.grid.file} has no column '{typed}', which columns.{role} names. {self.listed()} "
                "Name one of them, or add that column."
            )
        index = self.only(role, found)
        held = [at for at, heading in enumerate(header) if heading.startswith(f"{header[index]}.")]
        if index not in self.grid.opened or not held:
            return index
        return self.only(role, self.by_heading(role, held) or held)

    def advice(self, role: str, index: int) -> str:
        """Return the setting that gives a column a role."""
        name = self.grid.name(index)
        is_plain = self.grid.header.count(name) == 1 and re.fullmatch(r"\w[\w .-]*", name)
        return advice(f"columns.{role}", name if is_plain else str(index + 1))

    def by_heading(self, role: str, among: Iterable[int]) -> list[int]:
        """Return those of some columns whose headings suit a role best."""
        allowed = set(among)
        groups = ([at for at in group if at in allowed] for group in ranked(role, self.grid.header))
        return next(filter(None, groups), [])

    def only(self, role: str, rivals: list[int]) -> int:
        if rivals[1:]:
            names = " and ".join(f"'{self.grid.name(at)}'" for at in rivals[:5])
            settings = " or ".join(self.advice(role, at) for at in rivals[:5])
            raise InputError(f"{self.grid.file}: the columns {names} could each be the {role}. Use {settings}.")
        return rivals[0]

    def lack(self, role: str) -> InputError:
        kind = NoLabelsError if role == "label" else InputError
        return kind(
            f"{self.grid.file} has no column that is plainly the {role}. {self.listed()} "
            f"Name it with --set columns.{role}=NAME, or add a column headed '{role}'."
        )

    def listed(self) -> str:
        if not self.grid.header:
            return f"It has no header, so its columns are called 1 to {self.grid.width}."
        return f"Its columns are {some([*map(self.grid.name, range(self.grid.width))], 30)}."

    def is_binary(self, index: int) -> bool:
        """A few stray cells must not hide what a column is. `flags` refuses them."""
        strays = {value for value in self.values(index) - YES - NO if not value.isdecimal() or not value.isascii()}
        if not self.values(index) <= YES | NO | strays:
            return False
        return not strays or 10 * sum(cell.lower() in strays for cell in self.grid.column(index)) <= len(self.grid.rows)

    def flags(self, index: int, *, may_lack: bool = False) -> list[bool]:
        """A missing value counts as false only where a row `may_lack` one."""
        cells = self.take(index)
        known = YES | NO | NO_VALUES if may_lack else YES | NO
        for at, cell in enumerate(cells):
            if cell.lower() not in known:
                raise InputError(
                    f"{self.grid.file}, {self.grid.place(at)}: '{cell}' under '{self.grid.name(index)}' is neither "
                    "true nor false. Write 1 or 0, or remove the row."
                )
        return [cell.lower() in YES for cell in cells]

    def take_paths(self) -> list[str]:
        if self.reading.path:
            return self.take(self.given("path", self.reading.path))
        sample = self.grid.rows[:_SAMPLE]
        of_images = [at for at in self.free if any(is_image(cells[at]) for _, cells in sample if at < len(cells))]
        of_photos = [at for at in of_images if not names_masks(self.grid.name(at))] or of_images
        rivals = self.by_heading("path", of_photos or self.free) or of_photos
        if not (rivals or self.grid.header):
            rivals = [0]
        if not rivals:
            raise self.lack("path")
        return self.take(self.only("path", rivals))
