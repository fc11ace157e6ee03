"""With `blend: true`, the logits are mixed with the frozen model's, after WiSE-FT (Wortsman et al., 2022).

The frozen model reads the `template`. `blend_trained` is its share among the trained class names. `blend_unseen` is its
share among the unseen names, and in the division of probability between trained and unseen names.

Training does not see the blend. Any head comes after it. The prompt file holds the shares, so the blend acts in
`predict`, `evaluate` and an exported model too.
"""

from dataclasses import replace

from pretune.features.needs import Needs
from pretune.kinds import Real
from pretune.parts.core.arguments import Scored
from pretune.parts.core.lazy import Tensor, functional
from pretune.parts.core.parameter import AUTO, Parameter
from pretune.parts.core.part import Part
from pretune.parts.zero_shot import template_parameter

_SHARE = Real(0, at_most=1, or_word=AUTO)


class Blend(Part):
    """It blends logits, since a context or an encoder has no frozen weights to go back to."""

    name = "blend"
    order = 74

    blend = Parameter(False, "Mix the logits with the frozen model's, outside training.")
    blend_trained = Parameter(
        AUTO,
        "The frozen model's share of the blend among the trained classes.",
        kind=_SHARE,
        tries=(0, 0.25, 0.5, 0.75, 1),
    )
    blend_unseen = Parameter(
        AUTO,
        "The frozen model's share of the blend among the unseen classes, and between trained and unseen ones.",
        kind=_SHARE,
        tries=(0.5, 0, 0.25, 0.75, 1),
        for_unseen=True,
    )
    template = template_parameter()

    def needs(self) -> Needs:
        return Needs(features=True, template=self.template)

    def scores(self, scored: Scored) -> Tensor:
        assert scored.frozen_image is not None
        text = functional.normalize(scored.frozen_text[self.template], dim=-1)
        frozen = scored.scale * scored.frozen_image @ text.T
        is_trained = scored.trained >= 0
        of_trained = scored.logits.lerp(frozen, self.blend_trained)
        blended = replace(scored, logits=scored.logits.lerp(frozen, self.blend_unseen))
        return blended.redivided(is_trained, of_trained)
