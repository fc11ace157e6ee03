"""This is the second stage of 2SFS (Farina et al., 2025).

The logit is as for `clap`, but the prototype starts at the learned text feature and is not held there. Unlike in the
paper, its batches are drawn from the first 10 views of each shot, with replacement.
"""

from pretune.kinds import Integer
from pretune.parts.core.arguments import Shots
from pretune.parts.core.lazy import Tensor, functional, torch
from pretune.parts.core.parameter import Parameter
from pretune.parts.heads import SHARES, Head, prototype_logits, strength_parameter
from pretune.parts.schedule import falling_rate, shots_a_class

_BATCH, _RATE, _WEIGHT_DECAY = 32, 2e-4, 0.01


class Prototypes(Head):
    """Each class's prototype starts at its learned text feature, and is then trained alone."""

    name = "prototypes"
    fits = (*Head.fits, "prototypes")
    learns = ("prototypes",)
    replaces = follows_text = True

    head_strength = strength_parameter(SHARES)
    prototype_steps = Parameter(
        120, "The prototypes are trained for this many steps for each shot of a class.", kind=Integer(1, 100_000)
    )

    def fit(self, shots: Shots) -> dict[str, Tensor]:
        assert shots.text is not None
        (rows, labels), shares = self.rows(shots), 1 / shots.class_sizes.clamp(min=1)
        prototypes = self.first_prototypes(shots.text, shots).clone().requires_grad_()
        optimizer = torch.optim.AdamW([prototypes], _RATE, weight_decay=_WEIGHT_DECAY, fused=True)
        steps = self.prototype_steps * shots_a_class(shots.class_sizes)
        for step, batch in enumerate(torch.randint(len(rows), (steps, _BATCH)).to(rows.device)):
            optimizer.param_groups[0]["lr"] = falling_rate(step / steps, _RATE)
            optimizer.zero_grad()
            logits = prototype_logits(rows[batch], prototypes, shots.scale)
            functional.cross_entropy(logits, labels[batch], shares).backward()
            optimizer.step()
        return super().fit(shots) | {"prototypes": prototypes.detach()}

    def head_logits(self, image: Tensor, scale: float) -> Tensor:
        return prototype_logits(image, self.fitted["prototypes"], scale)
