"""What the user has said about data that could be read in two ways."""

from dataclasses import dataclass

LAYOUTS = ("auto", "classes", "splits", "batches", "table")
NO_COLUMN = "none"


@dataclass(frozen=True)
class Reading:
    """The settings `layout` and `columns`. A column is given by its heading, or by its number from 1."""

    layout: str = "auto"
    path: str | None = None
    label: str | None = None
    split: str | None = None
    group: str | None = None
    named: frozenset[str] = frozenset()
    """The classes that `class_names` or `base_classes` name. Such a one is a class, even if it reads as "no label"."""

    @property
    def wants_table(self) -> bool:
        return self.layout == "table" or (
            self.layout == "auto" and any((self.path, self.label, self.split, self.group))
        )


AS_FOUND = Reading()
