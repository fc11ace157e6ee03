"""The one forward pass, from a prompt and some images to logits. Training and inference share it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from pretune.backbone.text_tower import Chunk, TextTower
from pretune.data.classes import plain
from pretune.features.images import Images
from pretune.features.needs import Needs
from pretune.parts.core.arguments import Batch, Output, Towers, Vectors
from pretune.parts.core.part import Part, Parts

# Images a batch in inference, when a prompt needs nothing but their features, and when it runs a tower on each.
_AT_ONCE, _AT_ONCE_THROUGH_TOWERS = 8192, 64


@dataclass(frozen=True)
class Candidates:
    """The classes to choose among, ready for the text tower."""

    chunks: list[Chunk]
    trained: Tensor
    """Each one's place among the classes that were trained on, or -1."""

    @classmethod
    def of(cls, names: Sequence[str], trained_on: Sequence[str], parts: Parts, tower: TextTower) -> Self:
        exact = {name: place for place, name in enumerate(trained_on)}
        loose = {plain(name): place for name, place in exact.items()}
        trained = [exact.get(name, loose.get(plain(name), -1)) for name in names]
        chunks = tower.prepare(parts.sentences(names, tower.tokenizer))
        return cls(chunks, torch.tensor(trained, device=tower.compute.device))


@dataclass(frozen=True)
class Scorer:
    """A prompt as it stands, on one set of classes."""

    vectors: Vectors
    parts: Parts
    """Those that inference runs."""
    candidates: Candidates
    towers: Towers

    @property
    def works_on_each_image(self) -> bool:
        return bool(self.parts.having(Part.fuse)) or self.vectors.vision is not None

    @property
    def needs(self) -> Needs:
        """The forms in which it takes images."""
        is_prompted = self.vectors.vision is not None
        own = Needs(features=not is_prompted, pixels=is_prompted)
        return Needs.of_all([own, *(part.needs() for part in self.parts)])

    @cached_property
    def shared_text(self) -> Tensor:
        """The classes' features without a fusion, which serve every image."""
        return self._text(self.vectors.context)

    def score(self, batch: Batch) -> Output:
        image, scale = self._image(batch), self.towers.text.logit_scale
        context = self.vectors.context
        for part in self.parts:
            context = part.fuse(context, batch)
        if context is self.vectors.context:
            text = self.shared_text
            logits = scale * image @ text.T
        else:
            text = self._text(context)
            logits = scale * torch.einsum("iw,icw->ic", image, text)
        output = Output(image, text, logits, scale, self.candidates.trained)
        for part in self.parts:
            output = replace(output, logits=part.logits(output))
        return output

    def logits(self, images: Images, rows: list[int] | None = None) -> Iterator[Tensor]:
        """Yield the logits of these rows, or of all, a batch at a time and without gradients."""
        size = _AT_ONCE_THROUGH_TOWERS if self.works_on_each_image else _AT_ONCE
        rows = [*range(len(images))] if rows is None else rows
        for first in range(0, len(rows), size):
            batch = Batch(images.take(rows[first : first + size]), self.towers.text.compute.device)
            with torch.no_grad():
                logits = self.score(batch).logits
            yield logits

    def _image(self, batch: Batch) -> Tensor:
        if self.vectors.vision is None:
            return batch.features
        assert self.towers.image
        assert batch.images.pixels is not None
        return self.towers.image.encode(batch.images.pixels, self.towers.text.compute, self.vectors.vision)

    def _text(self, context: Tensor) -> Tensor:
        features = self.towers.text.encode(self.candidates.chunks, context, self.vectors.deep)
        return functional.normalize(features, dim=-1)
