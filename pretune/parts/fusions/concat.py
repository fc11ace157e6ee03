"""These are QNet's ablations that join c and m side by side.

`concat` passes them through one linear layer. `mlp` adds a ReLU and a second linear layer.
"""

from typing import Any

from pretune.parts.core.lazy import Module, Tensor, nn, torch
from pretune.parts.fusions import FUSION_SKIP, MetaNetFusion


class Concat(MetaNetFusion):
    """A linear layer takes the joined vectors back to the context's width."""

    name = "concat"

    fusion_skip = FUSION_SKIP

    def networks(self, width: int) -> dict[str, Module]:
        return {"network": nn.Sequential(nn.Linear(2 * width, width))}

    def combine(self, context: Tensor, image: Tensor) -> Any:
        return self.weights.network(torch.cat([context, image], dim=-1))


class Mlp(Concat):
    """Two layers do that."""

    name = "mlp"

    def networks(self, width: int) -> dict[str, Module]:
        return {"network": nn.Sequential(nn.Linear(2 * width, width), nn.ReLU(), nn.Linear(width, width))}
