"""AdamW (Loshchilov and Hutter, 2019)."""

from pretune.parts.core.lazy import Tensor, torch
from pretune.parts.optimizers import Optimizer


class AdamW(Optimizer):
    """Scales each weight's step by its own gradients, and applies the weight decay apart from them."""

    name = "adamw"

    def optimizer_for(self, weights: list[Tensor]) -> "torch.optim.Optimizer":
        rate, decay = self.params.get("lr", 0), self.params["weight_decay"]
        return torch.optim.AdamW(weights, rate, weight_decay=decay, fused=True, capturable=weights[0].is_cuda)
