"""Where a table's images lie. An export may give a server's paths, bare file names, or ids without endings."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize
from urllib.parse import unquote

from pretune.data.files import children, image_root, is_clutter, is_image, lies_in, written_path
from pretune.data.label_files import holds_label_files
from pretune.data.masks import masks_among
from pretune.data.spelling import Speller
from pretune.data.split_names import split_in

_DEEPEST = 5
_SAMPLE = 20
_UPLOAD_MARK = re.compile(r"(?<=/)[0-9a-f]{8}-(?=[^/]+$)")

Located = tuple[Path, list[list[str]]]
"""A root, and from there the files that each row could mean. A file that is nowhere keeps its path."""


class Wanted(NamedTuple):
    """What a row says of its image."""

    path: str
    label: str
    split: str
    group: str = ""


def locate(table: Path, rows: Sequence[Wanted]) -> Located:
    """Look from the table's folder, and failing that from the folder above."""
    root, places = _locate_in(table.parent, table, rows)
    sample = slice(None, None, len(rows) // _SAMPLE + 1)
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
    if not any(lies_in(root, path) for path in spelt[:: max(1, len(paths) // _SAMPLE)]):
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
