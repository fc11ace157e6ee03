"""A head is a second classifier of the trained classes, which learns from the features of the shots.

It works beside a learned prompt or without one. The prompt file holds it, so it acts in `predict`, `evaluate` and an
exported model too. In the formulas below, x is an image's unit feature, z is the similarity logit of a class, and *a*
is `head_strength`.

All heads but `dept` are fitted outside training, and leave the prompt's training as it was. They use the first 10 views
of each shot (20 for `clap`), or as many as `views` allows. If training changes the images' features, they are fitted
anew at each validation. `prototypes` and `kernel` always are.

With further `encoders`, x is all the unit features that `head_reads` names, joined and scaled to unit length. Those
encoders know no text, so for them a class's mean feature stands in for its text feature. Names that were never trained
on are scored by the backbone alone.

**A head cannot swamp unseen names.** The trained classes together keep the probability that the similarity logits gave
them, and the head only divides it among them. A confident head still puts more of it on one class, which may then beat
an unseen name. The score `all` shows the net effect.

Departures from the papers:

- The published methods score base and new classes by different rules, and say nothing of a mixed list. The rule above
  is pretune's own.
- All classes weigh alike, however many shots they have. A base class without any shots counts as unseen.
- Strengths are chosen on `val_shots` images of each class, and from pretune's own lists of values. The authors use the
  whole validation split.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import ClassVar, TypeVar

from pretune.features.needs import Needs
from pretune.kinds import Real
from pretune.parts.core.arguments import Scored, Shots, Towers
from pretune.parts.core.lazy import Tensor, functional, torch
from pretune.parts.core.parameter import AUTO, WITH_SHOTS, Parameter
from pretune.parts.core.part import Part

SHARES = (0.7, 0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.8, 0.9, 1)

_Each = TypeVar("_Each")


def strength_parameter(tries: Sequence[float]) -> Parameter:
    help = "What the head's logits are multiplied by. For clap, dept and prototypes it is their share, up to 1."
    return Parameter(AUTO, help, kind=Real(0, or_word=AUTO), tries=tries)


def prototype_logits(image: Tensor, prototypes: Tensor, scale: float) -> Tensor:
    return scale * image @ functional.normalize(prototypes, dim=-1).T


class Head(Part):
    """It only divides the probability that the similarity logits give to the classes that have shots."""

    family = "head"
    order = 76
    requires = WITH_SHOTS
    fits: ClassVar[tuple[str, ...]] = ("has_shots",)
    replaces = False
    """Whether its logits take a share from the similarity logits, rather than add to them."""

    head = Parameter("none", "A second classifier of the trained classes, on the images' features.")
    head_strength = strength_parameter([1])
    head_reads = Parameter(
        ["all", "backbone", "further"], "Whose features the head reads: the backbone's, the further encoders', or all."
    )

    def head_logits(self, image: Tensor, scale: float) -> Tensor:
        """Return [images, base classes]."""
        raise NotImplementedError

    def check(self, towers: Towers) -> list[str]:
        if self.replaces and self.head_strength > 1:
            return [f"head_strength: for {self.name} it is a share, and {self.head_strength:g} is above 1. Lower it."]
        if self.head_reads == "further" and not towers.further_widths:
            return ["head_reads: further needs a further encoder. Name one in encoders, or remove it."]
        return []

    def needs(self) -> Needs:
        return Needs(views=10, further=self.head_reads != "backbone")

    def read(self, backbone: _Each, further: Mapping[str, _Each]) -> list[_Each]:
        """Return what belongs to the encoders that it reads."""
        own = [] if self.head_reads == "further" else [backbone]
        return [*own, *(() if self.head_reads == "backbone" else further.values())]

    def joined(self, backbone: Tensor, further: Mapping[str, Tensor]) -> Tensor:
        features = self.read(backbone, further)
        return torch.cat(features, dim=-1) / math.sqrt(len(features)) if features[1:] else features[0]

    def rows(self, shots: Shots) -> tuple[Tensor, Tensor]:
        """Return its features and the labels, with each view of each shot as a row of its own."""
        return replace(shots, features=self.joined(shots.features, shots.further)).rows()

    def first_prototypes(self, text: Tensor, shots: Shots) -> Tensor:
        """Return the classes' text features, with the further encoders' class means beside them at the same length."""
        means = {}
        for key, features in shots.further.items():
            sums = text.new_zeros(len(text), features.shape[-1]).index_add(0, shots.labels, features.mean(dim=0))
            means[key] = functional.normalize(sums, dim=-1) * text.norm(dim=-1, keepdim=True)
        return self.joined(text, means)

    def fit(self, shots: Shots) -> dict[str, Tensor]:
        return {"has_shots": shots.class_sizes > 0}

    def knows(self, scored: Scored) -> Tensor:
        """Return a mask of the classes that it has seen shots of."""
        return (scored.trained >= 0) & self.fitted["has_shots"][scored.trained]

    def scores(self, scored: Scored) -> Tensor:
        known, strength = self.knows(scored), self.head_strength
        own = self.head_logits(self.joined(scored.image, scored.further), scored.scale)[:, scored.trained]
        kept = 1 - strength if self.replaces else 1
        return scored.redivided(known, kept * scored.logits + strength * own)
