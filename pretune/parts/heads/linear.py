"""This is a linear probe as a head.

A trained class's logit is z plus *a* times the logit of a logistic regression on the shots' features.
"""

from pretune.kinds import Real
from pretune.parts.core.arguments import Shots
from pretune.parts.core.lazy import Tensor
from pretune.parts.core.parameter import Parameter
from pretune.parts.heads import Head, strength_parameter


class Linear(Head):
    """Logistic regression on every view of every shot."""

    name = "linear"
    fits = (*Head.fits, "weight")
    learns = ("weight",)

    head_strength = strength_parameter((1, 0.1, 0.2, 0.5, 2, 5, 10, 20))
    linear_penalty = Parameter(1e-5, "The L2 penalty on the linear head's weights.", kind=Real(0))

    def fit(self, shots: Shots) -> dict[str, Tensor]:
        from pretune.features.logistic import fit_logistic, with_ones

        rows, labels = self.rows(shots)
        [weight] = fit_logistic(with_ones(rows), labels, len(shots.class_sizes), [self.linear_penalty])
        return super().fit(shots) | {"weight": weight}

    def head_logits(self, image: Tensor, scale: float) -> Tensor:
        from pretune.backbone.compute import product

        weight = self.fitted["weight"]
        return product(image, weight[:-1]) + weight[-1]
