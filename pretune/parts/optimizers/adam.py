"""This is Adam (Kingma and Ba, 2015) as TCP uses it.

It has an epsilon of 0.001, and the weight decay is added to the gradient.
"""

from pretune.parts.core.lazy import Tensor, torch
from pretune.parts.optimizers import Optimizer

_EPSILON = 1e-3


class Adam(Optimizer):
    """Its large epsilon damps small gradients, and its weight decay is added to the gradient."""

    name = "adam"

    def optimizer_for(self, weights: list[Tensor]) -> "torch.optim.Optimizer":
        rate, decay = self.params.get("lr", 0), self.params["weight_decay"]
        return torch.optim.Adam(weights, rate, eps=_EPSILON, weight_decay=decay, fused=True)
