"""An ensemble is a prompt of several members, which are averaged with equal weights. It works wherever a prompt does.

Members that change only the text are first folded into one. That has the mean of their unit class vectors, and so gives
the mean of their logits for the price of one. Unseen names get the mean of all the members' logits. Heads may be far
surer than prompts, and would drown them in such a mean. So the trained names keep the members' mean share of the
probability, and divide it by the mean of the members' own divisions. No weight is fitted, since a few validation images
would fit noise.

Members share the frozen features of an image. One that changes the image tower, or has a fusion, adds its own cost.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from pretune.features.images import Images
from pretune.features.needs import Needs
from pretune.model.prompt import Prompt
from pretune.model.scorer import Scorer, batches_of, final_logits
from pretune.parts.core.arguments import Scored, Towers
from pretune.parts.core.part import Part
from pretune.parts.core.registry import BUILT_IN, Registry


@dataclass(frozen=True)
class Ensemble:
    """A prompt's members on one set of classes. With one member, it is that member."""

    members: list[Scorer]

    @classmethod
    def of(cls, prompt: Prompt, classes: Sequence[str], towers: Towers, registry: Registry = BUILT_IN) -> Self:
        return cls([single.scorer(classes, towers, registry) for single in prompt.singles])

    @cached_property
    def needs(self) -> Needs:
        return Needs.of_all([member.needs for member in self.members])

    @cached_property
    def apart(self) -> list[Scorer]:
        """The members that are not folded."""
        return [member for member in self.members if not (self.members[1:] and _is_text_only(member))]

    @cached_property
    def folded(self) -> Tensor | None:
        """The others' class vectors. Normalising them again would change the mean of the logits."""
        with torch.no_grad():
            texts = [member.shared_text for member in self.members if self.members[1:] and _is_text_only(member)]
        return torch.stack(texts).mean(dim=0) if texts else None

    def scored(self, images: Images) -> Iterator[Scored]:
        """Yield the final logits, a batch at a time and without gradients."""
        is_slow = any(member.works_on_each_image for member in self.members)
        for batch in batches_of(images, self.members[0].towers.text.compute.device, through_networks=is_slow):
            own = [member.scored_batch(batch) for member in self.apart]
            yield self.joined(own, None if self.folded is None else batch.features)

    def logits(self, images: Images) -> Iterator[Tensor]:
        return (scored.logits for scored in self.scored(images))

    def joined(self, own: list[Scored], features: Tensor | None) -> Scored:
        """Finish what each member that is `apart` has begun, and average. The folded ones need the frozen features."""
        every = [
            replace(each, logits=final_logits(member.parts, each)) for member, each in zip(self.apart, own, strict=True)
        ]
        shares, first = [1 / len(self.members)] * len(own), self.members[0]
        if self.folded is not None:
            assert features is not None
            scale = first.towers.text.logit_scale
            every.append(
                Scored(scale * features @ self.folded.T, features, scale, first.candidates.trained, {}, features)
            )
            shares.append(1 - sum(shares))
        if len(every) == 1:
            return every[0]
        logits = torch.stack([each.logits for each in every])
        return replace(every[0], logits=averaged(logits, logits.new_tensor(shares), every[0].trained >= 0))


def averaged(logits: Tensor, shares: Tensor, is_trained: Tensor) -> Tensor:
    """Map [members, images, classes] to [images, classes]. Neither kind of name has a say in the other's order."""
    shares, of_trained = shares[:, None, None], logits.where(is_trained, -math.inf)
    total = (shares * of_trained.logsumexp(dim=2, keepdim=True)).sum(dim=0)
    division = (shares.log() + of_trained.log_softmax(dim=2)).logsumexp(dim=0)
    return (total + division).where(is_trained, (shares * logits).sum(dim=0))


def _is_text_only(member: Scorer) -> bool:
    return not (member.works_on_each_image or member.parts.having(Part.logits, Part.scores))
