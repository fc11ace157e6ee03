"""Which of a table's columns holds the paths, and what the others hold."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from pretune.data.files import is_image
from pretune.data.tables.grid import Grid, NoLabelsError
from pretune.data.tables.headings import key_of, ranked
from pretune.errors import InputError, some

YES, NO = {"1", "1.0", "true", "yes", "y", "t"}, {"0", "0.0", "false", "no", "n", "f", ""}
_SAMPLE = 200


@dataclass
class Columns:
    """A table's columns, each of which is taken for one purpose at most."""

    grid: Grid

    def __post_init__(self) -> None:
        self.free: list[int] = [*range(self.grid.width)]
        self.warnings: list[str] = []
        self.notes: list[str] = []

    @cached_property
    def values(self) -> list[set[str]]:
        """Each column's distinct values, in lower case."""
        return [{*map(str.lower, set(self.grid.column(at)))} for at in range(self.grid.width)]

    def take(self, index: int) -> list[str]:
        self.free = [at for at in self.free if at != index]
        return self.grid.column(index)

    def given(self, role: str, typed: str) -> int:
        """Return the column that a setting names."""
        header = self.grid.header
        exact = [at for at, heading in enumerate(header) if heading == typed]
        loose = [at for at, heading in enumerate(header) if key_of(heading) == key_of(typed)]
        numbered = [int(typed) - 1] if typed.isdecimal() and 1 <= int(typed) <= self.grid.width else []
        if not (found := exact or loose or numbered):
            raise InputError(f"{self.grid.file} has no column '{typed}', which columns.{role} names. {self.listed()}")
        return self.only(role, found)

    def by_heading(self, role: str, among: Iterable[int]) -> list[int]:
        """Return those of some columns whose headings suit a role best."""
        allowed = set(among)
        groups = ([at for at in group if at in allowed] for group in ranked(role, self.grid.header))
        return next(filter(None, groups), [])

    def only(self, role: str, rivals: list[int]) -> int:
        if rivals[1:]:
            names = " and ".join(f"'{self.grid.name(at)}'" for at in rivals[:5])
            first = self.grid.name(rivals[0])
            example = first if self.grid.header.count(first) == 1 and first.isidentifier() else rivals[0] + 1
            raise InputError(
                f"{self.grid.file}: the columns {names} could each be the {role}. "
                f"Name the right one, as in --set columns.{role}={example}."
            )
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
        strays = {value for value in self.values[index] - YES - NO if not value.isdecimal() or not value.isascii()}
        if not self.values[index] <= YES | NO | strays:
            return False
        return not strays or 10 * sum(cell.lower() in strays for cell in self.grid.column(index)) <= len(self.grid.rows)

    def flags(self, index: int) -> list[bool]:
        cells = self.take(index)
        for (line, _), cell in zip(self.grid.rows, cells, strict=True):
            if cell.lower() not in YES | NO:
                raise InputError(
                    f"{self.grid.file}, line {line}: '{cell}' under '{self.grid.name(index)}' is neither true nor "
                    "false. Write 1 or 0, or remove the row."
                )
        return [cell.lower() in YES for cell in cells]

    def take_paths(self, typed: str | None) -> list[str]:
        if typed:
            return self.take(self.given("path", typed))
        sample = self.grid.rows[:_SAMPLE]
        of_images = [at for at in self.free if any(is_image(cells[at]) for _, cells in sample if at < len(cells))]
        rivals = self.by_heading("path", of_images or self.free) or of_images
        if not (rivals or self.grid.header):
            rivals = [0]
        if not rivals:
            raise self.lack("path")
        return self.take(self.only("path", rivals))
