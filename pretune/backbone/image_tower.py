"""The frozen image tower. It takes no prompt, so it stays the source library's own module."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from pretune.backbone.compute import Compute
from pretune.backbone.linear import FrozenProducts
from pretune.backbone.preprocess import Preprocess


@dataclass(frozen=True)
class ImageTower:
    module: nn.Module
    forward: Callable[[Tensor], Tensor]
    preprocess: Preprocess

    def encode(self, pixels: Tensor, compute: Compute) -> Tensor:
        """Return unit features on the CPU for [images, 3, height, width]."""
        self.module.to(compute.device)
        autocast = torch.autocast(compute.device, compute.dtype, enabled=compute.dtype != torch.float32)
        with torch.no_grad(), autocast, FrozenProducts():
            features = self.forward(pixels.to(compute.device))
        return functional.normalize(features.float(), dim=-1).cpu()
