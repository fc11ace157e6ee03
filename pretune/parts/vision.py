"""With `vision`, the image tower gets prompts too, as many as the context has vectors.

They are appended to the image's patches before the tower's first norm, overwritten in the same layers as the text's,
and dropped before pooling. With `independent` they are free vectors, as in IVLP. With `coupled` they are each layer's
own linear map of that layer's text vectors, as in MaPLe. Coupled prompts are made after the encoder and before the
fusion, so they do not depend on the image.

Vision prompts run the image tower at every step. Every view is decoded once, and its pixels are kept on disk. A tower
that is not a plain Vision Transformer is refused before any trial. Dropping the prompts before SigLIP's attention
pooling is pretune's own choice, since no published method covers SigLIP.
"""

import copy
from dataclasses import replace

from pretune.features.needs import Needs
from pretune.parts.context import PUBLISHED_RANDOM_STD
from pretune.parts.core.arguments import Towers, Vectors
from pretune.parts.core.lazy import Module, Tensor, nn, torch
from pretune.parts.core.parameter import PROMPTED, Parameter
from pretune.parts.core.part import Part
from pretune.parts.deep import DEPTH, too_deep


class Vision(Part):
    """Vectors that join the patch tokens in as many layers as the text tower has prompts."""

    family = "vision"
    order = 50
    requires = PROMPTED

    vision = Parameter(
        "none", "Prompts in the image tower: free vectors, or a linear map of each layer's text prompts."
    )
    depth = DEPTH

    def check(self, towers: Towers) -> list[str]:
        blocks = towers.image and towers.image.blocks
        return too_deep(self.params, "image", len(blocks.layers)) if blocks else []

    def needs(self) -> Needs:
        return Needs(pixels=True, enters_towers=True)


class Independent(Vision):
    """Free vectors."""

    name = "independent"

    def build(self, towers: Towers, classes: list[str]) -> Tensor:
        shape = (self.depth, self.params["context_length"], towers.vision_width)
        return nn.Parameter(PUBLISHED_RANDOM_STD * torch.randn(shape))

    def vectors(self, vectors: Vectors) -> Vectors:
        return replace(vectors, vision=self.weights)


class Coupled(Vision):
    """A linear map of each layer's text prompts."""

    name = "coupled"

    def build(self, towers: Towers, classes: list[str]) -> Module:
        # As published, the deeper layers' maps start as copies of one draw.
        first = nn.Linear(towers.text_width, towers.vision_width)
        deeper = nn.Linear(towers.text_width, towers.vision_width)
        return nn.ModuleList([first, *(copy.deepcopy(deeper) for _ in range(self.depth - 1))])

    def vectors(self, vectors: Vectors) -> Vectors:
        layers = [vectors.context] if vectors.deep is None else [vectors.context, *vectors.deep]
        coupled = [couple(text) for couple, text in zip(self.weights, layers, strict=True)]
        return replace(vectors, vision=torch.stack(coupled))
