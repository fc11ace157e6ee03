"""This is AdamW (Loshchilov and Hutter, 2019), with torch's default betas.

Its `weight_decay` is applied apart from the gradient, and so must be far larger than SGD's to matter.
"""

from pretune.parts.core.lazy import Tensor, torch
from pretune.parts.optimizers import Optimizer


class AdamW(Optimizer):
    """Scales each weight's step by its own gradients, and applies the weight decay apart from them."""

    name = "adamw"

    def optimizer_for(self, weights: list[Tensor]) -> "torch.optim.Optimizer":
        rate, decay = self.params.get("lr", 0), self.params["weight_decay"]
        return torch.optim.AdamW(weights, rate, weight_decay=decay, fused=True)
