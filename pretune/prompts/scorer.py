"""The one forward pass, from a prompt and some images to logits. Training and inference share it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pretune.backbone.image_tower import ImageTower
from pretune.backbone.text_tower import Chunk, TextTower
from pretune.features.images import Images
from pretune.prompts.fusions import OVER_PATCHES
from pretune.prompts.model import Learned
from pretune.prompts.parameter import Params

# Images a batch in inference, when a prompt needs nothing but their features, and when it runs a tower on each.
_AT_ONCE, _AT_ONCE_THROUGH_TOWERS = 8192, 64


@dataclass(frozen=True)
class Pass:
    image: Tensor
    """Unit features: [images, width]."""
    text: Tensor
    """Unit features: [classes, width], or with a fusion [images, classes, width]."""
    logits: Tensor


@dataclass(frozen=True)
class Scorer:
    """A prompt as it stands, on one set of classes."""

    learned: Learned
    params: Params
    classes: list[Chunk]
    text_tower: TextTower
    image_tower: ImageTower | None

    @property
    def works_on_each_image(self) -> bool:
        return self.learned.fusion is not None or self.learned.vision is not None

    @cached_property
    def shared_text(self) -> Tensor:
        """The classes' features without a fusion, which serve every image."""
        return self._text(self.learned.context)

    def __call__(self, images: Images) -> Pass:
        image = self._image(images)
        if self.learned.fusion is None:
            return Pass(image, self.shared_text, self.text_tower.logit_scale * image @ self.shared_text.T)
        condition = self._patches(images) if self.params["fusion"] in OVER_PATCHES else self.frozen_features(images)
        text = self._text(self.learned.fusion(self.learned.context, condition))
        return Pass(image, text, self.text_tower.logit_scale * torch.einsum("iw,icw->ic", image, text))

    def logits(self, images: Images, rows: list[int] | None = None) -> Iterator[Tensor]:
        """Yield the logits of these rows, or of all, a batch at a time and without gradients."""
        size = _AT_ONCE_THROUGH_TOWERS if self.works_on_each_image else _AT_ONCE
        rows = [*range(len(images))] if rows is None else rows
        for first in range(0, len(rows), size):
            with torch.no_grad():
                logits = self(images.take(rows[first : first + size])).logits
            yield logits

    def frozen_features(self, images: Images) -> Tensor:
        if images.placed is not None:
            return images.placed
        return torch.tensor(images.features, device=self.text_tower.compute.device)

    def _patches(self, images: Images) -> Tensor:
        assert images.patches is not None
        return torch.from_numpy(np.stack(images.patches)).to(self.text_tower.compute.device, non_blocking=True).float()

    def _image(self, images: Images) -> Tensor:
        if self.learned.vision is None:
            return self.frozen_features(images)
        assert self.image_tower
        assert images.pixels is not None
        return self.image_tower.encode(images.pixels, self.text_tower.compute, self.learned.vision)

    def _text(self, context: Tensor) -> Tensor:
        return functional.normalize(self.text_tower.encode(self.classes, context, self.learned.deep), dim=-1)
