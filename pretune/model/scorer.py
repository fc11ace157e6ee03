"""The one forward pass, from a prompt and some images to logits. Training and inference share it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from pretune.features.images import Images
from pretune.features.needs import Needs
from pretune.model.candidates import Candidates
from pretune.parts.core.arguments import Batch, Output, Scored, Towers, Vectors
from pretune.parts.core.part import Part, Parts

# Images a batch in inference, when a prompt needs nothing but their features, and when it runs a network on each.
_AT_ONCE, _AT_ONCE_THROUGH_NETWORKS = 8192, 64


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
        return bool(self.parts.having(Part.fuse)) or self.changes_image_features

    @property
    def changes_image_features(self) -> bool:
        return bool(self.parts.having(Part.pool)) or self.vectors.vision is not None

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
        """Return what training sees."""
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

    def logits(self, images: Images) -> Iterator[Tensor]:
        """Yield the final logits, a batch at a time and without gradients."""
        return (final_logits(self.parts, scored) for scored in self.scored(images))

    def scored(self, images: Images) -> Iterator[Scored]:
        """Yield what the parts' `scores` start from."""
        for batch in self._batches(images):
            with torch.no_grad():
                output = self.score(batch)
            frozen = None if images.features is None else batch.features
            yield Scored(output.logits, output.image, output.scale, output.trained, self.candidates.frozen_text, frozen)

    @torch.no_grad()
    def image_features(self, images: Images) -> Tensor:
        return torch.cat([*map(self._image, self._batches(images))])

    def _batches(self, images: Images) -> Iterator[Batch]:
        size = _AT_ONCE_THROUGH_NETWORKS if self.works_on_each_image else _AT_ONCE
        for first in range(0, len(images), size):
            rows = range(first, min(first + size, len(images)))
            yield Batch(images.take(rows), self.towers.text.compute.device)

    def _image(self, batch: Batch) -> Tensor:
        prompts, pooling = self.vectors.vision, self.parts.having(Part.pool)
        if prompts is None and not pooling:
            return batch.features
        if prompts is None:
            frames = batch.frames
        else:
            tower, pixels, compute = self.towers.image, batch.images.pixels, self.towers.text.compute
            assert tower
            assert pixels is not None
            if not pooling:
                return tower.encode(pixels, compute, prompts)
            frames = tower.encode_frames(pixels, compute, prompts)
        [part] = pooling
        return functional.normalize(part.pool(frames), dim=-1)

    def _text(self, context: Tensor) -> Tensor:
        candidates, features = self.candidates, self.candidates.fixed_text
        if features is None:
            own = [part.class_vectors(candidates.frozen_text) for part in self.parts.having(Part.class_vectors)]
            features = self.towers.text.encode(candidates.chunks, context, self.vectors.deep, *own)
        return functional.normalize(features, dim=-1)


@torch.no_grad()
def final_logits(parts: Parts, scored: Scored) -> Tensor:
    """The parts get a copy, since the same logits serve many tries."""
    for part in parts.having(Part.scores):
        scored = replace(scored, logits=part.scores(replace(scored, logits=scored.logits.clone())))
    return scored.logits
