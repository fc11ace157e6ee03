"""What a loader hands over from a source library."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from torch import Tensor, nn

from pretune.backbone.anatomy import Anatomy
from pretune.backbone.image_tower import ImageTower
from pretune.backbone.text_tower import TextTower


class UnsupportedModelError(Exception):
    """The model is of a kind that pretune cannot prompt. The message says in what way."""


@dataclass(frozen=True)
class StockModel:
    """A library's own model beside the towers that were made of it, so that they can be checked against it."""

    model: nn.Module
    text: TextTower
    image: ImageTower
    encode_text: Callable[[str], Tensor]
    """The library's own way from a sentence to its feature, against which `text` is checked."""
    text_anatomy: Anatomy

    def overwrite(self, weights: Mapping[str, Mapping[str, Tensor]]) -> None:
        """Write the `image` and `text` towers' changed weights into the library's model."""
        self.text_anatomy.overwrite(weights.get("text", {}))
        if "image" in weights:
            assert self.image.blocks
            self.image.blocks.anatomy(self.image.module).overwrite(weights["image"])
