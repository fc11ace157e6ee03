"""Where a table's images lie. An export may give a server's paths, bare file names, or ids without endings."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize
from urllib.parse import unquote

from pretune.data.files import children, image_root, is_clutter, is_image, lies_in
from pretune.data.split_names import split_in

_DEEPEST = 5


class Wanted(NamedTuple):
    """What a row says of its image."""

    path: str
    label: str
    split: str


def locate(table: Path, rows: Sequence[Wanted]) -> tuple[Path, list[list[str]]]:
    """Return a root, and from there the files that each row could mean. A file that is nowhere keeps its path."""
    paths = [row.path for row in rows]
    is_bare = not any("/" in path for path in paths)
    as_written = [[path] for path in paths]
    if is_bare and len(set(paths)) < len(set(rows)):  # one name stands for several images, so no one folder has them
        return table.parent, _or_else(_by_name(table.parent, rows), as_written)
    root = image_root(table, paths, _own_folder(table, rows))
    if not is_bare and any(lies_in(root, path) for path in paths[:: max(1, len(paths) // 20)]):
        lost = [row for row in rows if not is_image(row.path) and not lies_in(root, row.path)]
        places = dict(zip(lost, _by_name(root, lost), strict=True)) if lost else {}
        return root, [places.get(row) or [row.path] for row in rows]
    held = sum(lies_in(root, path) for path in paths) if is_bare else 0
    if held == len(paths):
        return root, as_written
    found = _by_name(table.parent, rows)
    # A few missing files are no reason to leave the folder that has the others.
    if 2 * held > len(paths) and sum(len(files) == 1 for files in found) <= held:
        return root, as_written
    return table.parent, _or_else(found, as_written)


def _or_else(found: list[list[str]], as_written: list[list[str]]) -> list[list[str]]:
    return [files or written for files, written in zip(found, as_written, strict=True)]


def _own_folder(table: Path, rows: Sequence[Wanted]) -> Path | None:
    """The folders of two splits may hold the same names."""
    splits = {row.split for row in rows}
    own = "train" if "train" in splits else min(splits)
    folders = [name for name in children(table.parent)[0] if split_in(name)[0] == own]
    return table.parent / folders[0] if len(folders) == 1 and not lies_in(table.parent, rows[0].path) else None


def _by_name(root: Path, rows: Sequence[Wanted]) -> list[list[str]]:
    """Return at most two files for each row."""
    index = _index(root)
    tails = [_longest_tail(row.path, index) for row in rows]
    # A missing file must not be taken for its namesake in another folder, so what tells some apart holds for all.
    depths = Counter(tail.count("/") for tail in tails if tail)
    usual = max(depths, key=depths.__getitem__, default=0)
    found = [index[tail] if tail and tail.count("/") >= usual else [] for tail in tails]
    found = _narrowed(found, [row.split for row in rows], _splits)
    found = _narrowed(found, ["train"] * len(rows), _splits)
    found = _narrowed(found, [row.label for row in rows], _folders)
    return [files[:2] for files in found]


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


def _index(root: Path) -> dict[str, list[str]]:
    """Return the images' paths from the root by each tail of those paths, with and without the ending."""
    index = defaultdict[str, list[str]](list)
    for folder, folders, files in os.walk(root, followlinks=True):
        steps = Path(folder).relative_to(root).parts
        folders[:] = sorted(name for name in folders if not is_clutter(name) and len(steps) < _DEEPEST)
        for name in sorted(name for name in files if is_image(name) and not is_clutter(name)):
            file = "/".join((*steps, name))
            for tail in _tails(file):
                index[tail].append(file)
                index[tail.rpartition(".")[0]].append(file)
    return index


def _longest_tail(path: str, index: dict[str, list[str]]) -> str:
    """An annotation tool may write the path as a URL does."""
    unquoted = unquote(path.replace("?d=", "/").partition("?")[0])
    return next((tail for tail in (*_tails(path), *_tails(unquoted)) if tail in index), "")


def _tails(path: str) -> list[str]:
    """Return `a/b/c`, `b/c` and `c`."""
    parts = normalize("NFC", path).split("/")[-_DEEPEST - 1 :]
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _folders(file: str) -> set[str]:
    return {*file.split("/")[:-1]}


def _splits(file: str) -> set[str]:
    return {split for folder in _folders(file) if (split := split_in(folder)[0])}
