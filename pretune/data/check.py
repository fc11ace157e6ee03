"""The result of checking some data."""

from collections.abc import Callable
from dataclasses import dataclass

from pretune.data.selection import Selection
from pretune.errors import InputError


@dataclass(frozen=True)
class DataCheck:
    """The images that some settings select, and all that is wrong with them."""

    selection: Selection
    errors: list[str]
    warnings: list[str]
    notes: list[str]

    def accepted(self, note: Callable[[str], None]) -> Selection:
        """Pass on what the user should know, and refuse images that cannot be used."""
        for text in (*self.notes, *self.warnings):
            note(text)
        if self.errors:
            raise InputError("\n".join(self.errors))
        return self.selection
