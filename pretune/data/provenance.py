"""What every result says about where it came from."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self


@dataclass(frozen=True)
class Provenance:
    """The conditions behind a result, which tell whether it compares with the papers'."""

    published_split: bool = False
    """Whether the data is a benchmark exactly as published. The splits must have the published sizes, and the split
    file its checksum (for Food101 and SUN397, its first image). No class may be renamed, the base classes must be the
    first half, all or none, and no image may be skipped or left out by `test_shots`.
    """
    published_backbone: bool = False
    """Whether the backbone is OpenAI's CLIP ViT-B/16 under one of its public names. A `local-dir:` copy is not
    recognised.
    """
    skipped_images: int = 0
    """The number of images that were left out because they could not be read."""
    select_on: str = "val"
    """What any choice among runs was made on."""
    protocol: str | None = None
    """The setting `protocol`, if it was set."""
    departures: list[str] = field(default_factory=list)
    """The settings that depart from that protocol."""
    device: str | None = None
    """This is `cpu` or `cuda`, or `null` if it is not known."""
    precision: str | None = None
    """The precision of the frozen text tower's matrix products, and of whatever trains."""
    image_precision: str | None = None
    """The precision in which the images were encoded."""

    @classmethod
    def of_all(cls, parts: Sequence[Self]) -> Self:
        """Return what holds for a mean over several data sets."""
        return replace(
            parts[0],
            published_split=all(part.published_split for part in parts),
            skipped_images=sum(part.skipped_images for part in parts),
        )

    def remarks(self) -> list[str]:
        marks = {"split": self.published_split, "backbone": self.published_backbone}
        remarks = [f"Broken images left out: {self.skipped_images}."] if self.skipped_images else []
        if other := [name for name, published in marks.items() if not published]:
            remarks.append(f"Not the published {' or '.join(other)}, so these figures do not compare with the papers'.")
        if self.departures:
            remarks.append(f"These depart from the {self.protocol} protocol: {', '.join(self.departures)}.")
        return remarks
