"""What a trial trains, and the one forward pass from a prompt and some images to logits, which inference shares."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from pretune.backbone.image_tower import by_clip, unit_means
from pretune.backbone.text_tower import Chunk, TextTower
from pretune.backbone.transformer import UNCHANGED, Changes
from pretune.data.classes import plain
from pretune.features.images import Images
from pretune.features.needs import Needs
from pretune.features.texts import Described, raw_features
from pretune.parts.core.arguments import Batch, LabelledBatch, Output, Replacements, Scored, Towers, Vectors
from pretune.parts.core.part import OptimizerPart, Part, Parts

# Images a batch in inference, when a prompt needs nothing but their features, and when it runs a network on each.
_AT_ONCE, _AT_ONCE_THROUGH_NETWORKS = 8192, 64


class Model(nn.Module):
    """Builds the parts' weights, and holds each under its part's key."""

    def __init__(self, parts: Parts, towers: Towers, classes: list[str]) -> None:
        super().__init__()
        self._parts = parts
        self._no_context = torch.empty(0, towers.text_width, device=towers.text.compute.device)
        for part in parts:
            part.weights = part.build(towers, classes)
            if part.weights is not None:
                setattr(self, part.key(), part.weights)

    def lighten(self, steps: int) -> None:
        """Let the parts swap their weights, unless one of them would read what those stand for."""
        parts = self._parts
        if parts.having(Part.gradients, Part.after_epoch) or not parts.the(OptimizerPart).is_linear:
            return
        for part in parts:
            if lighter := part.replacements().lighter_weights:
                part.weights = lighter(steps)
                setattr(self, part.key(), part.weights)

    def forward(self) -> Vectors:
        vectors = Vectors(self._no_context)
        for part in self._parts:
            vectors = part.vectors(vectors)
        return vectors

    def final_vectors(self) -> Vectors:
        """Return the vectors for inference. They may share the model's weights, and so hold until the next step."""
        self.eval()
        with torch.no_grad():
            return self.forward().detached()

    def tensors(self) -> dict[str, Tensor]:
        """Return what a prompt file holds: the vectors, and the tensors of the parts that inference runs."""
        parts = self._parts.for_inference()
        keys = [part.key() for part in parts]
        weights = {name: weight for name, weight in self.state_dict().items() if name.partition(".")[0] in keys}
        fitted = {saved: part.fitted[name] for part in parts for name, saved in fitted_names(part).items()}
        tensors = self.final_vectors().by_name() | weights | fitted
        return {name: tensor.cpu().clone() for name, tensor in tensors.items()}


def fitted_names(part: Part) -> dict[str, str]:
    """Return the name in a prompt file of each tensor that the part's `fit` returns."""
    return {name: f"{part.key()}.fitted.{name}" for name in part.fits}


@dataclass(frozen=True)
class Candidates:
    """Some class names, ready for the text tower."""

    chunks: list[Chunk]
    trained: Tensor
    """Each one's place among the classes that were trained on, or -1."""
    frozen_text: dict[str, Tensor]
    """Their raw features, by the `template` of some part's `needs`."""
    described: Tensor | None
    """Their descriptions' unit features or zeros, if those act on their sentences, which then hold no context."""
    fixed_text: Tensor | None
    """Their sentences' raw features, if those never change."""
    chunks_of: Callable[[list[int]], list[Chunk]] | None = None
    """Prepares only some of them."""

    @classmethod
    def of(
        cls, names: Sequence[str], trained_on: Sequence[str], parts: Parts, tower: TextTower, described: Described
    ) -> Self:
        rows = described_rows(names, described, tower) if parts.replacements.frozen_features else None
        templates = {template for part in parts if (template := part.needs().template)}
        frozen = {template: adjusted(raw_features(template, names, tower), rows, parts) for template in templates}
        sentences, changes = parts.sentences(names, tower.tokenizer), parts.changes("text")
        has_context = min(sentences[0], default=0) < 0
        start = tower.frozen_states(sentences, changes.first) if changes and not has_context else None
        inserted, apart = changes.inserted if changes else 0, bool(parts.replacements.class_vectors)

        def chunks_of(places: list[int]) -> list[Chunk]:
            its_start = start and replace(start, states=[start.states[place] for place in places])
            chosen = [sentences[place] for place in places]
            return tower.prepare(chosen, apart=apart, inserted=inserted, start=its_start)

        chunks = chunks_of([*range(len(names))])
        fixed = None if has_context or changes else adjusted(tower.encode(chunks), rows, parts)
        trained = torch.tensor(_places(names, trained_on), device=tower.compute.device)
        return cls(chunks, trained, frozen, None if has_context else rows, fixed, chunks_of)

    def only(self, places: Tensor) -> Self:
        assert self.chunks_of
        frozen = {name: text[places] for name, text in self.frozen_text.items()}
        described, fixed = (None if each is None else each[places] for each in (self.described, self.fixed_text))
        return type(self)(self.chunks_of(places.tolist()), self.trained[places], frozen, described, fixed)

    def joined(self, other: Self) -> Self:
        frozen = {name: torch.cat([text, other.frozen_text[name]]) for name, text in self.frozen_text.items()}
        described, fixed = _joined(self.described, other.described), _joined(self.fixed_text, other.fixed_text)
        return type(self)(
            self.chunks + other.chunks, torch.cat([self.trained, other.trained]), frozen, described, fixed
        )


def _joined(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    return None if first is None or second is None else torch.cat([first, second])


def _places(names: Sequence[str], trained_on: Sequence[str]) -> list[int]:
    """Match names as they are spelled, and then loosely. Classes that share a name are matched in order."""
    places = [-1] * len(names)
    for form in (str, plain):
        taken, free = set(places), defaultdict[str, list[int]](list)
        for place, name in enumerate(trained_on):
            if place not in taken:
                free[form(name)].append(place)
        for at, name in enumerate(names):
            if places[at] < 0 and free[form(name)]:
                places[at] = free[form(name)].pop(0)
    return places


def described_rows(names: Sequence[str], described: Described, tower: TextTower) -> Tensor:
    nothing = np.zeros(tower.feature_width, np.float32)
    rows = np.stack([described.get(plain(name), nothing) for name in names])
    return torch.from_numpy(rows).to(tower.compute.device)


def adjusted(features: Tensor, described: Tensor | None, parts: Parts) -> Tensor:
    """Return a template's features as the parts would have them."""
    adjust = parts.replacements.frozen_features
    return adjust(features, described) if adjust and described is not None else features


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
        return (
            bool(self.parts.replacements.pool or self.parts.having(Part.adapt_image)) or self.needs.passes_image_tower
        )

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

    def adapted(self, image: Tensor) -> Tensor:
        """The parts get a copy, since the frozen features serve every step."""
        for part in self.parts.having(Part.adapt_image):
            image = functional.normalize(part.adapt_image(image.clone()), dim=-1)
        return image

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
        return map(self.scored_batch, self._batches(images))

    def scored_batch(self, batch: Batch) -> Scored:
        with torch.no_grad():
            output = self.score(batch)
        scored = self.scored_output(output, None if batch.images.features is None else batch.features)
        return replace(scored, further=batch.further)

    def scored_output(self, output: Output, frozen_image: Tensor | None) -> Scored:
        frozen, second = self.candidates.frozen_text, output.second_logits
        text = output.text if output.text.dim() == 2 else None
        return Scored(
            output.logits, output.image, output.scale, output.trained, frozen, frozen_image, second, text=text
        )

    @torch.no_grad()
    def image_features(self, images: Images) -> Tensor:
        return torch.cat([self._image(batch)[0] for batch in self._batches(images)])

    def _batches(self, images: Images) -> Iterator[Batch]:
        return batches_of(images, self.towers.text.compute.device, through_networks=self.works_on_each_image)

    @cached_property
    def _changes(self) -> dict[str, Changes | None]:
        return {side: self.parts.changes(side) for side in ("image", "text")}

    def _image(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """Return the images' unit features, and any second ones."""
        image, second = self._encoded(batch)
        return self.adapted(image), second

    def _encoded(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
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


def batches_of(images: Images, device: str, *, through_networks: bool) -> Iterator[Batch]:
    size = _AT_ONCE_THROUGH_NETWORKS if through_networks else _AT_ONCE
    for first in range(0, len(images), size):
        yield Batch(images.take(range(first, min(first + size, len(images)))), device)


def _logits(image: Tensor, text: Tensor, scale: float) -> Tensor:
    """With a fusion, each image has text features of its own.

    As a batched product, that has an outer product for its gradient. On a GPU, torch would compile a kernel for it.
    """
    if text.dim() == 2:
        return scale * image @ text.T
    if torch.is_grad_enabled():
        return scale * (image[:, None] * text).sum(dim=-1)
    return scale * torch.einsum("iw,icw->ic", image, text)


@torch.no_grad()
def final_logits(parts: Parts, scored: Scored) -> Tensor:
    """The parts get a copy, since the same logits serve many tries."""
    for part in parts.having(Part.scores):
        scored = replace(scored, logits=part.scores(replace(scored, logits=scored.logits.clone())))
    return scored.logits
