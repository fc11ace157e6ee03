"""Labelled images, whatever their source."""

import math
from dataclasses import dataclass
from pathlib import Path

PLAIN_TEMPLATE = "a photo of a {}."


@dataclass(frozen=True, slots=True)
class Example:
    name: str
    """The image's path under the data's image folder."""
    label: int
    """An index into `Dataset.classes`."""
    source: Path | bytes

    def read(self) -> bytes:
        """Return the image file's bytes."""
        return self.source if isinstance(self.source, bytes) else self.source.read_bytes()


@dataclass(frozen=True)
class Dataset:
    classes: list[str]
    """In the order of their labels, so the base classes come first."""
    train: list[Example]
    val: list[Example]
    test: list[Example]
    template: str = PLAIN_TEMPLATE
    """The hand-written prompt that suits these images."""
    augment: str = "reference"
    """The augmentation that suits these images."""

    @property
    def base_count(self) -> int:
        return math.ceil(len(self.classes) / 2)
