"""What every result says about where it came from."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Provenance:
    published_split: bool = False
    """A benchmark with its published split and names, whole, and cut into the published halves or none."""
    published_backbone: bool = False
    """OpenAI's CLIP ViT-B/16."""
    skipped_images: int = 0

    def remarks(self) -> list[str]:
        marks = {"split": self.published_split, "backbone": self.published_backbone}
        remarks = [f"Broken images left out: {self.skipped_images}."] if self.skipped_images else []
        if other := [name for name, published in marks.items() if not published]:
            remarks.append(f"Not the published {' or '.join(other)}, so these figures do not compare with the papers'.")
        return remarks
