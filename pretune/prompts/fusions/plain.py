"""Fusions of the context with one vector for the image, which CoCoOp's meta-net makes from its feature."""

import torch
from torch import Tensor, nn

from pretune.prompts.parameter import Params, Widths


class MetaFusion(nn.Module):
    def __init__(self, widths: Widths, params: Params) -> None:
        super().__init__()
        hidden = max(1, widths.features // 16)
        self.meta_net = nn.Sequential(nn.Linear(widths.features, hidden), nn.ReLU(), nn.Linear(hidden, widths.text))
        self.skip = params.get("fusion_skip", False)

    def forward(self, context: Tensor, features: Tensor) -> Tensor:
        """Return [images, context_length, width]."""
        context, image = torch.broadcast_tensors(context, self.meta_net(features)[:, None])
        fused = self.fuse(context, image)
        return context + fused if self.skip else fused

    def fuse(self, context: Tensor, image: Tensor) -> Tensor:
        raise NotImplementedError


class Add(MetaFusion):
    def fuse(self, context: Tensor, image: Tensor) -> Tensor:
        return context + image


class Concat(MetaFusion):
    def __init__(self, widths: Widths, params: Params) -> None:
        super().__init__(widths, params)
        self.network = nn.Sequential(nn.Linear(2 * widths.text, widths.text))

    def fuse(self, context: Tensor, image: Tensor) -> Tensor:
        fused: Tensor = self.network(torch.cat([context, image], dim=-1))
        return fused


class Mlp(Concat):
    def __init__(self, widths: Widths, params: Params) -> None:
        super().__init__(widths, params)
        self.network.append(nn.ReLU()).append(nn.Linear(widths.text, widths.text))


class Adapter(MetaFusion):
    def __init__(self, widths: Widths, params: Params) -> None:
        super().__init__(widths, params)
        hidden = widths.text // 4
        self.network = nn.Sequential(nn.Linear(widths.text, hidden), nn.ReLU(), nn.Linear(hidden, widths.text))

    def fuse(self, context: Tensor, image: Tensor) -> Tensor:
        change: Tensor = self.network(context + image)
        return context + image + change
