"""This is QNet's adapter ablation.

For s = c + m, the context is s + up(ReLU(down(s))), where down goes to a quarter of the width.
"""

from typing import Any

from pretune.parts.core.lazy import Module, Tensor, nn
from pretune.parts.fusions import MetaNetFusion


class Adapter(MetaNetFusion):
    """The sum of the context and the image, plus what a bottleneck makes of it."""

    name = "adapter"

    def networks(self, width: int) -> dict[str, Module]:
        hidden = width // 4
        return {"network": nn.Sequential(nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, width))}

    def combine(self, context: Tensor, image: Tensor) -> Any:
        change = self.weights.network(context + image)
        return context + image + change
