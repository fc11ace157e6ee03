"""A fusion gives each image a context of its own, as in CoCoOp (Zhou et al., 2022) and QNet (Shi et al.).

Each image then needs its own pass through the text tower, in prediction too. CoCoOp's meta-net turns the image's
frozen, unprompted feature into a vector m. The meta-net is a linear layer to a sixteenth of the width, a ReLU, and
another linear layer. In the formulas below, c is one vector of the context.

The two quaternion fusions, `concat` and `mlp` replace the context, and so scramble the phrase that it starts from.
`fusion_skip: true` adds c back. Unlike in CoCoOp's code, any `class_position` works. `pretune explain` shows the
context as it is before the fusion.
"""

from typing import Any

from pretune.parts.core.arguments import Batch, Towers
from pretune.parts.core.lazy import Module, Tensor, nn, torch
from pretune.parts.core.parameter import PROMPTED, Parameter
from pretune.parts.core.part import Part

FUSION_SKIP = Parameter(False, "Add the context to the fusion's output, which would otherwise replace it.")


class Fusion(Part):
    """Gives each image a context of its own."""

    family = "fusion"
    order = 30
    requires = PROMPTED

    fusion = Parameter("none", "How each image changes the context.")


class MetaNetFusion(Fusion):
    """Combines the context with one vector for the image, which CoCoOp's meta-net makes from its feature."""

    def networks(self, width: int) -> dict[str, Module]:
        """Return those that `combine` uses, by the names that their tensors are saved under."""
        return {}

    def combine(self, context: Tensor, image: Tensor) -> Any:
        """Both are [images, context_length, width], and so is the result."""
        raise NotImplementedError

    def build(self, towers: Towers, classes: list[str]) -> Module:
        features, width = towers.feature_width, towers.text_width
        hidden = max(1, features // 16)
        meta_net = nn.Sequential(nn.Linear(features, hidden), nn.ReLU(), nn.Linear(hidden, width))
        return nn.ModuleDict({"meta_net": meta_net, **self.networks(width)})

    def fuse(self, context: Tensor, batch: Batch) -> Tensor:
        context, image = torch.broadcast_tensors(context, self.weights.meta_net(batch.features)[:, None])
        fused: Tensor = self.combine(context, image)
        return context + fused if self.params.get("fusion_skip") else fused
