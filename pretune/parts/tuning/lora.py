"""This is CLIP-LoRA (Zanella and Ben Ayed, 2024).

It trains a product of two matrices, of rank `lora_rank`, beside each query, key and value projection. The product
starts at zero, and is scaled by `lora_alpha` over the root of the rank. Outside training it is merged into the weights,
so it makes predictions no slower.

The words that all the classes share are computed once. So, unlike in the paper, the dropout treats them alike for every
class.
"""

import math
from functools import partial
from typing import TYPE_CHECKING

from pretune.kinds import Integer, Real
from pretune.parts.core.lazy import Module, Tensor, functional, nn, torch
from pretune.parts.core.parameter import Parameter
from pretune.parts.tuning import Tuning

if TYPE_CHECKING:
    from pretune.backbone.transformer import Changes, Transformer

_PROJECTIONS = {"query": [0], "key_value": [1, 2]}
"""A tower's linear layers, with the places of theirs among the three pairs of factors."""


class Lora(Tuning):
    """A product of two thin matrices joins each query, key and value projection. Outside training it is merged in."""

    name = "lora"

    lora_rank = Parameter(2, "The inner width of each of LoRA's products.", kind=Integer(1, 1024))
    lora_alpha = Parameter(1.0, "Each of LoRA's products is scaled by this over the root of the rank.", kind=Real(0))
    lora_dropout = Parameter(0.25, "The dropout on the input of each of LoRA's products.", kind=Real(0, below=1))

    def weights_for(self, tower: "Transformer") -> Module:
        layers, bound = tower.layers - self.first, 1 / math.sqrt(tower.width)
        down = torch.empty(layers, 3, self.lora_rank, tower.width).uniform_(-bound, bound)
        return nn.ParameterDict({"down": down, "up": torch.zeros(layers, 3, tower.width, self.lora_rank)})

    def changes_from(self, side: str) -> "Changes":
        from pretune.backbone.transformer import Changes

        own, scale = self.weights[side], self.lora_alpha / math.sqrt(self.lora_rank)
        factors = {
            f"{layer}.{name}": [(downs[place], ups[place]) for place in places]
            for layer, (downs, ups) in enumerate(zip(own["down"], scale * own["up"], strict=True), self.first)
            for name, places in _PROJECTIONS.items()
        }
        if self.weights.training:
            return Changes(self.first, additions={name: partial(self._added, each) for name, each in factors.items()})
        updates = {f"{name}.weight": torch.cat([up @ down for down, up in each]) for name, each in factors.items()}
        return Changes(self.first, {name: self.towers[side].copy_of(name) + each for name, each in updates.items()})

    def _added(self, factors: list[tuple[Tensor, Tensor]], x: Tensor) -> Tensor:
        return torch.cat([functional.dropout(x, self.lora_dropout) @ down.T @ up.T for down, up in factors], dim=-1)
