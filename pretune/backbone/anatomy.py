"""Where a library's model keeps each weight that pretune's towers name."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from pretune.backbone.transformer import folded


@dataclass(frozen=True)
class Anatomy:
    """One tower of a library's model."""

    views: dict[str, Tensor]
    """They share the model's memory, and have `Transformer`'s names, except that `key` and `value` are apart."""
    layers: int
    heads: int
    activation: str
    norm_eps: float
    pool: nn.Module | None = None

    def fields(self) -> dict[str, Any]:
        """Return those of a `Transformer` that computes the same."""
        weights = {}
        for name, view in self.views.items():
            if ".key." in name:
                value = self.views[name.replace(".key.", ".value.")]
                weights[name.replace(".key.", ".key_value.")] = torch.cat([view, value])
            elif ".value." not in name:
                weights[name] = view.contiguous()
        shape = {"layers": self.layers, "heads": self.heads, "norm_eps": self.norm_eps}
        return shape | {"weights": folded(weights, self.activation), "activation": self.activation}

    def overwrite(self, weights: Mapping[str, Tensor]) -> None:
        """Write `Changes.weights` into the library's model, which must be one that nothing else uses."""
        for name, weight in weights.items():
            names = [name.replace("key_value", half) for half in ("key", "value")] if "key_value" in name else [name]
            for own, rows in zip(names, weight.chunk(len(names)), strict=True):
                self.views[own].copy_(rows)


def named_weights(modules: Mapping[str, nn.Module], prefix: str = "") -> dict[str, Tensor]:
    """Return views of the modules' weights and biases."""
    return {
        f"{prefix}{name}.{kind}": weight.detach()
        for name, module in modules.items()
        for kind, weight in module.named_parameters()
    }


def split_attention(weight: Tensor, bias: Tensor, prefix: str) -> dict[str, Tensor]:
    """Return views of the query, key and value projections, of which a library has made one."""
    return {
        f"{prefix}{name}.{kind}": rows
        for kind, fused in (("weight", weight), ("bias", bias))
        for name, rows in zip(("query", "key", "value"), fused.detach().chunk(3), strict=True)
    }
