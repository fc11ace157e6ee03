"""Images without labels can teach a model what its classes look like, once a few shots have named them.

The setting `unlabelled` names their folder, and switches `self_training` on. A `kernel` head on the frozen features
labels those images. The ones that it is surest of join the shots, and it is fitted again, in two rounds. Its logits
then take the share `unlabelled_weight` among the trained classes, after any other head.

The folder may lack classes, be lopsided or hold strangers, and then the head can get worse. So the share is `auto`, and
validation may set it to 0. The prompt file holds the fitted head, and each image's answer depends on no other.
"""

from dataclasses import replace

from pretune.features.needs import Needs
from pretune.kinds import Real
from pretune.parts.core.arguments import Pool, Scored, Shots
from pretune.parts.core.lazy import Tensor, functional, torch
from pretune.parts.core.parameter import AUTO, WITH_SHOTS, Parameter
from pretune.parts.core.part import Part
from pretune.parts.heads import kernel
from pretune.parts.zero_shot import template_parameter

_HEAD = {
    "head_reads": "all",
    "head_strength": 1,
    "kernel_sharpness": 1.0,
    "kernel_ridge": 0.1,
    "kernel_text": 0.7,
    "kernel_prior": 2.0,
    "kernel_shrinkage": 1.0,
}
# Each round takes this share of the images that a class is given, but no more than so many.
_SHARES, _MOST_A_CLASS = (0.3, 0.6), 32
# This share of all the images is too doubtful for any class, so that one which the folder lacks gets none.
_DOUBTFUL = 0.3


class SelfTraining(Part):
    """It reads the frozen model, so that training costs it no second fit."""

    name = "self_training"
    order = 77
    requires = WITH_SHOTS
    fits = kernel.Kernel.fits

    self_training = Parameter(False, "Learn from the unlabelled images too. Giving those makes the default true.")
    unlabelled_weight = Parameter(
        AUTO,
        "The share of the logits that goes to the head which has seen the unlabelled images.",
        kind=Real(0, at_most=1, or_word=AUTO),
        tries=(0, 0.5, 1),
    )
    template = template_parameter()

    def needs(self) -> Needs:
        return Needs(features=True, further=True, unlabelled=True, views=10, template=self.template)

    def fit(self, shots: Shots) -> dict[str, Tensor]:
        assert shots.plain is not None
        assert shots.unlabelled is not None
        text, pool = functional.normalize(shots.frozen_text[self.template], dim=-1), shots.unlabelled
        head = kernel.Kernel(_HEAD)
        head.fitted = head.fit(Shots.frozen(shots.plain, shots.labels, text, shots.scale))
        for share in _SHARES:
            logits = head.scores(Scored.frozen(pool, text, shots.scale))
            rows, guesses = surest(logits, share, shots.class_sizes > 0)
            images, labels = Pool.of_all([shots.plain, pool.take(rows)]), torch.cat([shots.labels, guesses])
            head.fitted = head.fit(Shots.frozen(images, labels, text, shots.scale))
        return head.fitted

    def scores(self, scored: Scored) -> Tensor:
        assert scored.frozen_image is not None
        head, text = kernel.Kernel(_HEAD), functional.normalize(scored.frozen_text[self.template], dim=-1)
        head.fitted = self.fitted
        frozen = replace(scored, logits=scored.scale * scored.frozen_image @ text.T, image=scored.frozen_image)
        return scored.redivided(head.knows(scored), scored.logits.lerp(head.scores(frozen), self.unlabelled_weight))


def surest(logits: Tensor, share: float, has_shots: Tensor) -> tuple[Tensor, Tensor]:
    """Return the rows of the images whose guesses lead by the most within each class, and those guesses."""
    best = functional.pad(logits, (0, 1), value=logits.min().item()).topk(2, dim=1)  # there may be only one class
    leads, guesses = best.values[:, 0] - best.values[:, 1], logits.argmax(dim=1)
    order = leads.argsort(descending=True, stable=True)
    order = order[guesses[order].argsort(stable=True)]
    sizes = guesses.bincount(minlength=len(has_shots))
    ranks = torch.arange(len(order), device=order.device) - (sizes.cumsum(0) - sizes)[guesses[order]]
    quotas = (share * sizes).clamp(max=_MOST_A_CLASS) * has_shots
    rows = order[(ranks < quotas[guesses[order]]) & (leads[order] >= leads.quantile(_DOUBTFUL))]
    return rows, guesses[rows]
