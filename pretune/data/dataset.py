"""Labelled images, whatever their source."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

PLAIN_TEMPLATE = "a photo of a {}."
SPLITS = ("train", "val", "test")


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
    benchmark: bool = False
    """A benchmark's images are decoded as the published code does, and its duplicates stay where they are."""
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
