"""Labelled images whatever their source, and what the user has said about reading them."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from pretune.data.classes import plain

LAYOUTS = ("auto", "classes", "splits", "batches", "table")
NO_COLUMN = "none"

PLAIN_TEMPLATE = "a photo of a {}."
SPLITS = ("train", "val", "test")

CHOSEN, RANDOM, GIVEN = PICKS = ("chosen", "random", "given")
"""How an image came into a table of `pretune label`: by the model's choice, by chance, or with labelled data."""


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


@dataclass(frozen=True, slots=True)
class Example:
    """One labelled image or video, which is read only when it is needed."""

    name: str
    """The image's path from the data's image folder."""
    label: int
    """An index into the classes."""
    source: Path | bytes
    """That folder, or the image file itself."""
    group: str | None = None
    """What it shares with the images that must stay on its side of every split, if there are any."""

    @property
    def location(self) -> str:
        return self.name if isinstance(self.source, bytes) else str(self.source / self.name)

    def read(self) -> bytes:
        """Return the image file's bytes."""
        return self.source if isinstance(self.source, bytes) else (self.source / self.name).read_bytes()


@dataclass(frozen=True)
class Grouping:
    """The settings that decide which images stay together, and so which are set aside for testing."""

    near_copies: bool = True
    stratify: bool = True
    level: int | None = None
    column: str | None = None
    literal: bool = False
    """Masks and images without a label then take part in the cut."""

    @property
    def names_groups(self) -> bool:
        return bool(self.level or self.column)


UNGROUPED = Grouping(near_copies=False, stratify=False, literal=True)


@dataclass(frozen=True)
class NearCopies:
    """What was found among some images, which are in the order of their labels and names."""

    among: str
    """A hash of their files and labels."""
    sets: list[list[int]]
    """The places of each set of near-copies."""
    alike: list[int]
    """The labels of the classes whose images resemble each other too much to be told from near-copies."""


@dataclass(frozen=True)
class Placement:
    """What a search must remember, to put each image where it was before."""

    near_copies: NearCopies | None = None
    trained: list[str] = field(default_factory=list)
    """Short hashes of the bytes and of the names of all the images that any round has left out of the test fifth."""
    tested: list[str] = field(default_factory=list)
    """Those of the latest test fifth."""


@dataclass(frozen=True)
class Dataset:
    """The classes and the splits that some data lists. No image has been opened to make it."""

    classes: list[str]
    """As the data spells them, in the order of their labels."""
    train: list[Example]
    val: list[Example]
    test: list[Example]
    template: str = PLAIN_TEMPLATE
    """The hand-written prompt that suits these images."""
    augment: str = "reference"
    """The augmentation that suits these images."""
    benchmark: str | None = None
    """Its name, if it is one. Its images are decoded as the published code does, and its duplicates stay in place."""
    keeps_splits: bool = False
    """Whether no near-copy may change its splits, although it is no benchmark."""
    grouping: Grouping = UNGROUPED
    placement: Placement = field(default_factory=Placement)
    published: bool = False
    """Whether the split is a benchmark's published one."""
    val_from_train: bool = False
    """Validate on training images that the draw leaves. ImageNet's own validation images are its test set."""
    cut: list[str] = field(default_factory=list)
    """The splits that the data lacked, and that were cut from `train`."""
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list, compare=False)
    """How the data was read, where that took a guess."""
    words: Mapping[str, str] = field(default_factory=dict)
    """The data's own names for classes that it spells as numbers."""
    pooled: bool = False
    """Whether `train` holds the validation images too, for cross-validation."""
    unlabelled: int = 0
    """How many images were left out for want of a label."""
    picked: Mapping[str, str] = field(default_factory=dict)
    """One of `PICKS` for each image in a table of `pretune label`, by name, whether it has a label or not."""
