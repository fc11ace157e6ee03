"""Which of a table's columns holds the paths, and what the others hold."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from pretune.data.files import is_image
from pretune.data.masks import names_masks
from pretune.data.reading import Reading, advice
from pretune.data.tables.grid import Grid, NoLabelsError
from pretune.data.tables.headings import key_of, ranked
from pretune.data.unlabelled import NO_VALUES
from pretune.errors import InputError, some

YES, NO = {"1", "1.0", "true", "yes", "y", "t"}, {"0", "0.0", "false", "no", "n", "f", ""}
_SAMPLE = 200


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
