"""The optimiser turns gradients into steps. Every optimiser follows the same schedule of learning rates.

#### `optimizer: adam`

This is Adam (Kingma and Ba, 2015) as TCP uses it.

It has an epsilon of 0.001, and the weight decay is added to the gradient.

#### `optimizer: adamw`

This is AdamW (Loshchilov and Hutter, 2019), with torch's default betas.

Its `weight_decay` is applied apart from the gradient, and so must be far larger than SGD's to matter.

#### `optimizer: sgd`

This is the default: SGD with a momentum of 0.9. The weight decay is added to the gradient.
"""

from pretune.parts.core.lazy import Tensor, torch
from pretune.parts.core.parameter import Parameter
from pretune.parts.core.part import OptimizerPart

_EPSILON = 1e-3


_MOMENTUM = 0.9


class Optimizer(OptimizerPart):
    """A subclass says which."""

    family = "optimizer"
    order = 65

    optimizer = Parameter("sgd", "The optimiser. sgd has a momentum of 0.9, and adam an epsilon of 0.001.")


class Adam(Optimizer):
    """Its large epsilon damps small gradients, and its weight decay is added to the gradient."""

    name = "adam"

    def optimizer_for(self, weights: list[Tensor]) -> "torch.optim.Optimizer":
        rate, decay = self.params.get("lr", 0), self.params["weight_decay"]
        return torch.optim.Adam(weights, rate, eps=_EPSILON, weight_decay=decay, fused=True)


class AdamW(Optimizer):
    """Scales each weight's step by its own gradients, and applies the weight decay apart from them."""

    name = "adamw"

    def optimizer_for(self, weights: list[Tensor]) -> "torch.optim.Optimizer":
        rate, decay = self.params.get("lr", 0), self.params["weight_decay"]
        return torch.optim.AdamW(weights, rate, weight_decay=decay, fused=True)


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
