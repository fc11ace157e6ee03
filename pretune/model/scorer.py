"""The one forward pass, from a prompt and some images to logits. Training and inference share it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pretune.backbone.image_tower import by_clip, unit_means
from pretune.backbone.transformer import UNCHANGED, Changes
from pretune.features.images import Images
from pretune.features.needs import Needs
from pretune.model.candidates import Candidates, adjusted
from pretune.parts.core.arguments import Batch, LabelledBatch, Output, Replacements, Scored, Towers, Vectors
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
        return bool(self.parts.replacements.pool) or self.needs.passes_image_tower

    @cached_property
    def needs(self) -> Needs:
        """The forms in which it takes images."""
        needs = Needs.of_all([Needs(pixels=self.vectors.vision is not None), *(part.needs() for part in self.parts)])
        return needs if needs.passes_image_tower else replace(needs, features=True)

    @cached_property
    def shared_text(self) -> Tensor:
        """The classes' features without a fusion, which serve every image."""
        return self._text(self.vectors.context, self.candidates)

    def score(self, batch: Batch, replacements: Replacements | None = None) -> Output:
        """Return what training sees. A step gives its `replacements`, since those may skip classes."""
        image, second = self._image(batch)
        context, kept = self.vectors.context, None
        for part in self.parts:
            context = part.fuse(context, batch)
        if replacements and replacements.step_classes:
            assert isinstance(batch, LabelledBatch)
            kept, others = replacements.step_classes(image, batch.labels)
            some = self._text(context, self.candidates.only(kept))
            text = others.expand(*some.shape[:-2], -1, -1).index_copy(-2, kept, some)
        else:
            text = self.shared_text if context is self.vectors.context else self._text(context, self.candidates)
        return self.output(image, text, second, kept)

    def output(self, image: Tensor, text: Tensor, second: Tensor | None = None, kept: Tensor | None = None) -> Output:
        """Return what follows from both towers' unit features."""
        scale = self.towers.text.logit_scale
        second_logits = None if second is None else _logits(second, text, scale)
        output = Output(image, text, _logits(image, text, scale), scale, self.candidates.trained, second_logits, kept)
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
            scored = self.scored_output(output, None if images.features is None else batch.features)
            yield replace(scored, further=batch.further)

    def scored_output(self, output: Output, frozen_image: Tensor | None) -> Scored:
        text, second = self.candidates.frozen_text, output.second_logits
        return Scored(output.logits, output.image, output.scale, output.trained, text, frozen_image, second)

    @torch.no_grad()
    def image_features(self, images: Images) -> Tensor:
        return torch.cat([self._image(batch)[0] for batch in self._batches(images)])

    def _batches(self, images: Images) -> Iterator[Batch]:
        size = _AT_ONCE_THROUGH_NETWORKS if self.works_on_each_image else _AT_ONCE
        for first in range(0, len(images), size):
            rows = range(first, min(first + size, len(images)))
            yield Batch(images.take(rows), self.towers.text.compute.device)

    @cached_property
    def _changes(self) -> dict[str, Changes | None]:
        return {side: self.parts.changes(side) for side in ("image", "text")}

    def _image(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """Return the images' unit features, and any second ones."""
        pool = self.parts.replacements.pool
        if not self.needs.passes_image_tower:
            return functional.normalize(pool(batch.frames), dim=-1) if pool else batch.features, None

        tower, compute, prompts = self.towers.image, self.towers.text.compute, self.vectors.vision
        start = max(self.needs.hidden, default=0)
        arrays = batch.images.hidden[start] if start else batch.images.pixels
        assert tower
        assert arrays is not None
        clips = [*map(np.asarray, arrays)]
        if changes := self._changes["image"]:
            frames, *others = tower.changed_frames(clips, start, compute, changes, prompts).unbind(1)
        else:
            frames, others = tower.frames(clips, compute, prompts), []
        second = unit_means(others[0], clips) if others else None
        if pool:
            return functional.normalize(pool(by_clip(frames, clips)), dim=-1), second
        return unit_means(frames, clips), second

    def _text(self, context: Tensor, candidates: Candidates) -> Tensor:
        features = candidates.fixed_text
        if features is None:
            class_vectors = self.parts.replacements.class_vectors
            own = class_vectors(candidates.frozen_text) if class_vectors else None
            changes = self._changes["text"] or UNCHANGED
            features = self.towers.text.encode(candidates.chunks, context, self.vectors.deep, own, changes)
            features = adjusted(features, candidates.described, self.parts)
        return functional.normalize(features, dim=-1)


def _logits(image: Tensor, text: Tensor, scale: float) -> Tensor:
    """With a fusion, each image has text features of its own."""
    return scale * image @ text.T if text.dim() == 2 else scale * torch.einsum("iw,icw->ic", image, text)


@torch.no_grad()
def final_logits(parts: Parts, scored: Scored) -> Tensor:
    """The parts get a copy, since the same logits serve many tries."""
    for part in parts.having(Part.scores):
        scored = replace(scored, logits=part.scores(replace(scored, logits=scored.logits.clone())))
    return scored.logits
