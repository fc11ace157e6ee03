"""This is Tip-Adapter (Zhang et al., 2022), in its form without training. Its trained form is left out.

A trained class's logit is z + *a* Σ exp(-b (1 - x·k)), where k runs over the class's shots and b is `tip_sharpness`.
The sum is scaled up for a class with fewer shots. Since the cache holds unit features, each k is the normalised mean of
the unit features of a shot's views, which departs from the paper.
"""

from pretune.kinds import Real
from pretune.parts.core.arguments import Shots
from pretune.parts.core.lazy import Tensor, functional, torch
from pretune.parts.core.parameter import AUTO, Parameter
from pretune.parts.heads import Head, strength_parameter

# Each image meets every shot, but only so many shots at once.
_AT_ONCE = 1024


class TipAdapter(Head):
    """Each shot votes for its class, the more the nearer it is. A class with fewer shots has heavier votes."""

    name = "tip_adapter"
    fits = (*Head.fits, "keys", "labels", "votes")

    head_strength = strength_parameter((2, 0.1, 0.5, 1, 3, 5, 10, 20, 50))
    tip_sharpness = Parameter(
        AUTO,
        "How fast a shot's vote fades with distance.",
        kind=Real(0, or_word=AUTO),
        tries=(5.5, 1, 2, 3.5, 8, 12, 20, 35),
    )

    def fit(self, shots: Shots) -> dict[str, Tensor]:
        sizes = shots.class_sizes.float()
        keys = functional.normalize(self.joined(shots.features, shots.further).mean(dim=0), dim=-1)
        votes = sizes[sizes > 0].mean() / sizes.clamp(min=1)
        return super().fit(shots) | {"keys": keys, "labels": shots.labels, "votes": votes}

    def head_logits(self, image: Tensor, scale: float) -> Tensor:
        keys, labels, votes = (self.fitted[name] for name in ("keys", "labels", "votes"))
        sums = image.new_zeros(len(votes), image.shape[0])
        for some, own_labels in zip(keys.split(_AT_ONCE), labels.split(_AT_ONCE), strict=True):
            sums = sums.index_add(0, own_labels, torch.exp(self.tip_sharpness * (some @ image.T - 1)))
        return votes * sums.T
