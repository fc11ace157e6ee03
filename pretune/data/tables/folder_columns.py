"""Paths that are split over several columns, such as a camera's folder and a file's name."""

from pathlib import Path

from pretune.data.files import lies_in, written_path
from pretune.data.tables.grid import Grid
from pretune.data.tables.places import Located, Wanted, home_of, locate, names_index, tail_depth
from pretune.errors import InputError

_SAMPLE = 20


def locate_rows(grid: Grid, rows: dict[int, Wanted]) -> Located:
    """Where the paths alone do not tell the images apart, put the folders from another column before them."""
    try:
        located = locate(grid.file, [*rows.values()])
    except InputError:  # several folders have all these names
        if joined := _with_folders(grid, rows):
            return locate_rows(grid, joined)
        raise
    root, places = located
    is_lost = not any(lies_in(root, files[0]) for files in places[:: len(places) // _SAMPLE + 1])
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
        sample = filled[:: len(filled) // _SAMPLE + 1]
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
