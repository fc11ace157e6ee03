"""What the user has said about data that could be read in two ways."""

import shlex
from dataclasses import dataclass
from functools import cached_property

from pretune.data.classes import plain

LAYOUTS = ("auto", "classes", "splits", "batches", "table")
NO_COLUMN = "none"


@dataclass(frozen=True)
class Reading:
    """The settings `layout`, `literal` and `columns`. A column is given by its heading, or by its number from 1."""

    layout: str = "auto"
    path: str | None = None
    label: str | None = None
    split: str | None = None
    group: str | None = None
    named: frozenset[str] = frozenset()
    """The classes that `class_names` or `base_classes` name. Such a one is a class, even if it reads as "no label"."""
    is_literal: bool = False
    """Whether every name is a class as it is spelt, and every image a photo."""

    @property
    def wants_table(self) -> bool:
        """A column of groups does not decide, since a table may give the groups of class folders."""
        return self.layout == "table" or (self.layout == "auto" and any((self.path, self.label, self.split)))

    def keeps(self, name: str) -> bool:
        """Tell whether the user has vouched for a class."""
        return self.is_literal or plain(name) in self._plainly_named

    @cached_property
    def _plainly_named(self) -> set[str]:
        return {*map(plain, self.named)}


AS_FOUND = Reading()


def advice(key: str, value: str) -> str:
    """Return a setting as it is typed into a shell."""
    return "--set " + shlex.quote(f"{key}={value}")
