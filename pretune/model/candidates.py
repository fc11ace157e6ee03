"""The classes to choose among, and all that the frozen model knows of them."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from pretune.backbone.text_tower import Chunk, TextTower
from pretune.data.classes import plain
from pretune.features.texts import Described, raw_features
from pretune.parts.core.part import Parts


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
