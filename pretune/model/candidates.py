"""The classes to choose among, and all that the frozen model knows of them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from pretune.backbone.text_tower import Chunk, TextTower
from pretune.data.classes import plain
from pretune.features.texts import Described, raw_features
from pretune.parts.core.part import Part, Parts


@dataclass(frozen=True)
class Candidates:
    """Some class names, ready for the text tower."""

    chunks: list[Chunk]
    trained: Tensor
    """Each one's place among the classes that were trained on, or -1."""
    frozen_text: dict[str, Tensor]
    """Their raw features, by the `template` of some part's `needs`."""
    fixed_text: Tensor | None
    """Their sentences' raw features, if those hold no context and so never change."""

    @classmethod
    def of(
        cls, names: Sequence[str], trained_on: Sequence[str], parts: Parts, tower: TextTower, described: Described
    ) -> Self:
        templates = {template for part in parts if (template := part.needs().template)}
        frozen = {
            template: adjusted(raw_features(template, names, tower), names, parts, described) for template in templates
        }
        chunks = tower.prepare(parts.sentences(names, tower.tokenizer), apart=bool(parts.having(Part.class_vectors)))
        fixed = None if len(chunks[0].slot_tokens) else adjusted(tower.encode(chunks), names, parts, described)
        return cls(chunks, torch.tensor(_places(names, trained_on), device=tower.compute.device), frozen, fixed)

    def joined(self, other: Self) -> Self:
        frozen = {name: torch.cat([text, other.frozen_text[name]]) for name, text in self.frozen_text.items()}
        fixed = None
        if self.fixed_text is not None and other.fixed_text is not None:
            fixed = torch.cat([self.fixed_text, other.fixed_text])
        return type(self)(self.chunks + other.chunks, torch.cat([self.trained, other.trained]), frozen, fixed)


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


def adjusted(features: Tensor, names: Sequence[str], parts: Parts, described: Described) -> Tensor:
    """Return frozen text features as the parts would have them."""
    for part in parts.having(Part.frozen_features):
        nothing = np.zeros(features.shape[1], np.float32)
        rows = np.stack([described.get(plain(name), nothing) for name in names])
        features = part.frozen_features(features, torch.from_numpy(rows).to(features.device))
    return features
