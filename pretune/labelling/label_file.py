"""The labels lie in a CSV file that `--data` reads, with a row for each image that has been answered.

- `path` leads from the file's own folder to the image.
- `label` is its class. It is `(none)` for an image of none of the classes, and empty for one that was skipped.
- `picked` is `chosen` if the model asked for the image, `random` if chance did, and `given` if it came with a label.
  A classifier is tested on the `random` images, and never on the `chosen` ones.
- `reviewed` is `yes` once a suspect label has been confirmed or corrected. The column appears with the first review.

You may edit the file, even while the page is open, and add rows or columns. A row needs only a path and a label. A cell
that a spreadsheet would run as a formula is written behind an apostrophe, which pretune takes off again.
"""

import csv
import io
import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import filelock

from pretune.cache import cache_folder
from pretune.data.classes import tidy
from pretune.data.dataset import Reading
from pretune.data.files import lies_in, written_path
from pretune.data.labels import no_labels, one_spelling, spreadsheet_text
from pretune.data.tables.columns import Columns, Wanted, locate_rows
from pretune.data.tables.documents import key_of, ranked
from pretune.data.tables.grid import Grid
from pretune.data.tables.table import PICKED, checked_grid, picks_column
from pretune.errors import InputError
from pretune.paths import write_atomically
from pretune.seeds import derive_seed

PATH, LABEL, SPLIT, REVIEWED = "path", "label", "split", "reviewed"
NONE_OF_THESE, SKIPPED = "(none)", ""

Cells = dict[str, str]
"""A row, by its headings."""


@dataclass(frozen=True)
class Answer:
    """What the file says of one image."""

    label: str
    """A class, `NONE_OF_THESE` or `SKIPPED`."""
    picked: str = ""
    is_reviewed: bool = False


class LabelFile:
    """Every change is on the disk before it returns, and builds on whatever another program has saved meanwhile."""

    def __init__(self, path: Path, reading: Reading) -> None:
        self.path, self._reading = path, reading
        self._header = [PATH, LABEL, PICKED]
        self._rows: dict[str, Cells] = {}
        self._given: Mapping[str, Cells] = {}
        self._content: bytes | None = None
        """What the rows were read from."""
        self._answers: dict[str, Answer] = {}

    def name_of(self, image: Path | str) -> str:
        """Return an image's path as the file has it."""
        if Path(image).absolute().drive != self.path.drive:
            return Path(image).absolute().as_posix()
        return Path(os.path.relpath(image, self.path.parent)).as_posix()

    def begin_with(self, given: Mapping[str, Cells]) -> None:
        """These rows stand in for any that the file lacks, and are written with its first change."""
        self._given, self._content = given, None

    def check_classes(self, names: Collection[str]) -> None:
        """Refuse those that `--data` would not read back as they are."""
        for name in sorted(no_labels(names, self._reading) | ({NONE_OF_THESE, SKIPPED} & {*names})):
            raise InputError(f"A table reads '{name}' as no label at all. Call that class something else.")

    def answers(self) -> dict[str, Answer]:
        content = self.path.read_bytes() if self.path.exists() else b""
        if content != self._content:
            if content.strip():
                self._read(checked_grid(self.path))
            else:
                self._rows = {}
            self._rows |= {name: cells for name, cells in self._given.items() if name not in self._rows}
            self._content, self._answers = content, self._answers_in(self._rows)
        return self._answers

    def further_cells(self) -> dict[str, Cells]:
        """Return each image's cells that could not be taken for its path, its label or its split."""
        self.answers()
        places = {at for role in (PATH, LABEL, SPLIT) for rank in ranked(role, self._header) for at in rank}
        others = [heading for at, heading in enumerate(self._header) if at not in places and heading != PICKED]
        return {name: {heading: cells[heading] for heading in others} for name, cells in self._rows.items()}

    def write(self, answers: Mapping[str, Answer | None]) -> None:
        """`None` takes an image's answer back."""
        cache_folder().mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(cache_folder() / f".labels-{derive_seed(str(self.path))}.lock"):
            self.answers()
            rows = self._rows | {name: self._changed(name, answer) for name, answer in answers.items()}
            rows = {name: cells for name, cells in rows.items() if name not in answers or _says_anything(cells)}
            content = _as_csv(self._header, rows.values())
            try:
                write_atomically(self.path, content)
            except OSError as error:
                raise InputError(
                    f"{self.path} cannot be written: {error.strerror}. Close any program that holds it, and check "
                    "that its disk has room."
                ) from error
            self._rows, self._content, self._answers = rows, content, self._answers_in(rows)

    def _changed(self, name: str, answer: Answer | None) -> Cells:
        answer = answer or Answer(SKIPPED)
        has_splits = answer.picked and any(SPLIT in cells for cells in self._rows.values())
        cells = self._rows.get(name, {SPLIT: "train"} if has_splits else {}) | {
            PATH: name,
            LABEL: answer.label,
            PICKED: answer.picked,
        }
        return cells | {REVIEWED: "yes" * answer.is_reviewed} if answer.is_reviewed or REVIEWED in cells else cells

    def _answers_in(self, rows: Mapping[str, Cells]) -> dict[str, Answer]:
        """The labels mean what they do to `--data`."""
        labels = {cell: tidy(cell) for cell in {cells[LABEL] for cells in rows.values()}}
        missing = no_labels({*labels.values()}, self._reading) | {SKIPPED}
        meanings = one_spelling({*labels.values()} - missing, self._reading) | {NONE_OF_THESE: NONE_OF_THESE}
        answers = {}
        for name, cells in rows.items():
            label, picked = meanings.get(labels[cells[LABEL]], SKIPPED), cells.get(PICKED, "").lower()
            if label or picked:
                answers[name] = Answer(label, picked, bool(cells.get(REVIEWED)))
        return answers

    def _read(self, grid: Grid) -> None:
        header = self._header_of(grid)
        listed = [dict.fromkeys(header, "") | dict(zip(header, cells, strict=False)) for _, cells in grid.rows]
        rows: dict[str, Cells] = {}
        for at, (cells, name) in enumerate(zip(listed, self._names_in(grid, listed), strict=True)):
            earlier = rows.get(name, {})
            if len({earlier.get(LABEL, SKIPPED), cells[LABEL]} - {SKIPPED}) > 1:
                raise InputError(f"{self.path}, {grid.place(at)}: {name} has another label further up. Keep one.")
            rows[name] = cells | {key: cell for key, cell in earlier.items() if cell} | {PATH: name}
        self._header, self._rows = header, rows

    def _header_of(self, grid: Grid) -> list[str]:
        """Return its headings, with pretune's own in pretune's spelling."""
        header = [grid.name(at) for at in range(grid.width)]
        columns = Columns(grid, self._reading)
        for role in (PATH, LABEL):
            if not (found := ranked(role, grid.header)):
                raise InputError(
                    f"{self.path} has no column headed '{role}'. Add that heading, or give another file as --labels."
                )
            header[columns.only(role, found[0])] = role
        header = [key_of(name) if key_of(name) in (PICKED, REVIEWED) else name for name in header]
        has_other_picks = PICKED in header and picks_column(grid) is None and any(grid.column(header.index(PICKED)))
        if has_other_picks or len({*header}) < len(header):
            cause = f"its column '{PICKED}' has other words than pretune's" if has_other_picks else "a heading recurs"
            raise InputError(f"{self.path} cannot take labels, since {cause}. Mend that, or give another --labels.")
        return header

    def _names_in(self, grid: Grid, listed: list[Cells]) -> list[str]:
        """Images are sought as `--data` seeks them. A path that leads nowhere stays as it is."""
        for at, cells in enumerate(listed):
            if not cells[PATH]:
                raise InputError(f"{self.path}, {grid.place(at)}: the path is empty. Fill it in, or remove the row.")
        if not listed:
            return []
        wanted = {at: Wanted(written_path(cells[PATH]), cells[LABEL], "train") for at, cells in enumerate(listed)}
        root, places = locate_rows(grid, wanted)
        names = []
        for cells, row, (image, *namesakes) in zip(listed, wanted.values(), places, strict=True):
            written, found = self.name_of(self.path.parent / row.path), self.name_of(root / image)
            # pretune's own rows say exactly where their images were. Another folder may have files of the same names.
            may_be_it = not cells.get(PICKED) or tidy(found).casefold() == tidy(written).casefold()
            names.append(found if may_be_it and lies_in(root, image) and not namesakes else written)
        return names


def can_hold(name: str) -> bool:
    """Tell whether a path comes back from a table as it went in."""
    return written_path(name) == name and not any(letter in "\r\n" or "\ud800" <= letter <= "\udfff" for letter in name)


def _says_anything(cells: Cells) -> bool:
    return any(cell for heading, cell in cells.items() if heading not in (PATH, SPLIT))


def _as_csv(header: list[str], rows: Iterable[Cells]) -> bytes:
    rows, text = [*rows], io.StringIO()
    header = [*dict.fromkeys([*header, *(heading for cells in rows for heading in cells)])]
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(header)
    guarded = (PATH, LABEL) if any(cells.get(PICKED) for cells in rows) else ()  # by which it is known as pretune's
    for cells in rows:
        own = cells | {heading: spreadsheet_text(cells[heading]) for heading in guarded}
        writer.writerow(own.get(heading, "") for heading in header)
    # Without the mark, Excel would garble other letters than ASCII's, and save them so.
    return text.getvalue().encode("ascii" if text.getvalue().isascii() else "utf-8-sig")
