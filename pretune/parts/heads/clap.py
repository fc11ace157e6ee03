"""This is CLAP, the class-adaptive linear probe (Silva-Rodríguez et al., 2024).

A trained class's logit is (1 - *a*) z plus *a* times the image's similarity to a learned prototype. The prototype
starts at the class's frozen text feature, and is held near it. For the published views, add `--set views=20`.
"""

from dataclasses import replace

from pretune.features.needs import Needs
from pretune.parts.core.arguments import Shots
from pretune.parts.core.lazy import Tensor, functional, torch
from pretune.parts.heads import SHARES, Head, prototype_logits, strength_parameter
from pretune.parts.schedule import scheduled_rate
from pretune.parts.zero_shot import template_parameter

_EPOCHS, _BATCH, _RATE, _MOMENTUM = 300, 256, 0.1, 0.9


class Clap(Head):
    """Prototypes start at the frozen text, and each is held there as firmly as zero-shot is right about its class."""

    name = "clap"
    fits = (*Head.fits, "prototypes")
    learns = ("prototypes",)
    replaces = True

    head_strength = strength_parameter(SHARES)
    template = template_parameter()

    def needs(self) -> Needs:
        return replace(super().needs(), views=20, template=self.template)

    def fit(self, shots: Shots) -> dict[str, Tensor]:
        (rows, labels), text = self.rows(shots), shots.frozen_text[self.template]
        holds = _mean_confidence(prototype_logits(shots.rows()[0], text, shots.scale), labels)
        text = self.first_prototypes(text, shots)
        shares = 1 / shots.class_sizes.clamp(min=1)
        prototypes = text.clone().requires_grad_()
        optimizer = torch.optim.SGD([prototypes], _RATE, _MOMENTUM)
        steps = max(1, len(shots.labels) // _BATCH)
        for epoch in range(1, _EPOCHS + 1):
            optimizer.param_groups[0]["lr"] = scheduled_rate(epoch, _EPOCHS, _RATE)
            for batch in torch.randperm(len(rows)).to(rows.device).split(_BATCH)[:steps]:
                logits = prototype_logits(rows[batch], prototypes, shots.scale)
                error = functional.cross_entropy(logits, labels[batch], shares)
                drift = (prototypes - text).square().sum(dim=1)
                optimizer.zero_grad()
                (error + (holds * drift).mean()).backward()
                optimizer.step()
        return super().fit(shots) | {"prototypes": prototypes.detach()}

    def head_logits(self, image: Tensor, scale: float) -> Tensor:
        return prototype_logits(image, self.fitted["prototypes"], scale)


def _mean_confidence(logits: Tensor, labels: Tensor) -> Tensor:
    """Return each class's mean probability over its own rows."""
    own = logits.softmax(dim=1).gather(1, labels[:, None])[:, 0]
    sums = own.new_zeros(logits.shape[1]).index_add(0, labels, own)
    return sums / labels.bincount(minlength=logits.shape[1]).clamp(min=1)
