"""This is the default: SGD with a momentum of 0.9. The weight decay is added to the gradient."""

from pretune.parts.core.lazy import Tensor, torch
from pretune.parts.optimizers import Optimizer

_MOMENTUM = 0.9


class Sgd(Optimizer):
    """Its weight decay is added to the gradient."""

    name = "sgd"
    is_linear = True

    def optimizer_for(self, weights: list[Tensor]) -> "torch.optim.Optimizer":
        rate, decay = self.params.get("lr", 0), self.params["weight_decay"]
        optimizer = torch.optim.SGD(weights, rate, _MOMENTUM, weight_decay=decay, fused=True)
        for weight in weights:  # the fused step would leave these uninitialised if its first one overflowed
            optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        return optimizer
