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
    root = image_root(table, paths, _own_folder(table, rows))
    sample = paths[:: max(1, len(paths) // 20)]
    hits = sum(lies_in(root, path) for path in sample)
    is_bare = not any("/" in path for path in paths)
    if hits and not is_bare:
        lost = [at for at, path in enumerate(paths) if not is_image(path) and not lies_in(root, path)]
    elif hits == len(sample) and len(set(paths)) == len(paths) and all(lies_in(root, path) for path in paths):
        lost = []
    else:
        root, lost = table.parent, [*range(len(rows))]
    places = [[path] for path in paths]
    for at, files in zip(lost, _by_name(root, [rows[at] for at in lost]) if lost else [], strict=True):
        places[at] = files or places[at]
    return root, places


def _own_folder(table: Path, rows: Sequence[Wanted]) -> Path | None:
    """The folders of two splits may hold the same names."""
    splits = {row.split for row in rows}
    own = "train" if "train" in splits else min(splits)
    folders = [name for name in children(table.parent)[0] if split_in(name)[0] == own]
    return table.parent / folders[0] if len(folders) == 1 and not lies_in(table.parent, rows[0].path) else None


def _by_name(root: Path, rows: list[Wanted]) -> list[list[str]]:
    index = _index(root)
    written = [_parts(row.path, index) for row in rows]
    found = [index.get(parts[-1], []) for parts in written]
    # A missing file must not be taken for its namesake in another folder, so what tells some apart holds for all.
    depths = [{file: _shared_depth(parts, file) for file in files} for parts, files in zip(written, found, strict=True)]
    counts = Counter(max(each.values()) for each in depths if each)
    usual = max(counts, key=counts.__getitem__, default=0)
    found = [[file for file in each if each[file] == max(usual, *each.values())] for each in depths]
    found = _narrowed(rows, found, lambda row, file: any(split_in(part)[0] == row.split for part in _folders(file)))
    found = _narrowed(rows, found, lambda row, file: any(split_in(part)[0] == "train" for part in _folders(file)))
    return _narrowed(rows, found, lambda row, file: row.label in _folders(file))


def _narrowed(rows: list[Wanted], found: list[list[str]], suits: Callable[[Wanted, str], bool]) -> list[list[str]]:
    """Apply a test if it tells some namesakes apart, and nearly every row has a file that passes it."""
    if not any(files[1:] for files in found):
        return found
    kept = [[file for file in files if suits(row, file)] for row, files in zip(rows, found, strict=True)]
    return kept if sum(map(bool, kept)) >= 0.9 * sum(map(bool, found)) else found


def _index(root: Path) -> dict[str, list[str]]:
    """Return the images' paths from the root by their names, with and without the ending."""
    index = defaultdict[str, list[str]](list)
    for folder, folders, files in os.walk(root, followlinks=True):
        steps = Path(folder).relative_to(root).parts
        folders[:] = sorted(name for name in folders if not is_clutter(name) and len(steps) < _DEEPEST)
        for name in sorted(name for name in files if is_image(name) and not is_clutter(name)):
            for key in (name, name.rpartition(".")[0]):
                index[normalize("NFC", key)].append("/".join((*steps, name)))
    return index


def _parts(path: str, index: dict[str, list[str]]) -> list[str]:
    """An annotation tool may write the path as a URL does."""
    parts = normalize("NFC", path).split("/")
    return parts if parts[-1] in index else normalize("NFC", unquote(path)).replace("?d=", "/").split("/")


def _shared_depth(written: list[str], file: str) -> int:
    """Return how many of the last folders agree."""
    pairs = zip(reversed(written[:-1]), reversed(_folders(normalize("NFC", file))), strict=False)
    return [*(ours == theirs for ours, theirs in pairs), False].index(False)


def _folders(file: str) -> list[str]:
    return file.split("/")[:-1]
