"""A plain Vision Transformer in pretune's own layers.

It counts images by `shape[0]`, since `len` would fix their number in an ONNX export.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from pretune.backbone.compute import Compute, FrozenProducts
from pretune.backbone.packing import Attention
from pretune.backbone.transformer import UNCHANGED, Changes, Transformer

_EVERY_TOKEN = Attention(groups=1)


@dataclass(frozen=True, kw_only=True)
class VisionTransformer(Transformer):
    """Its weights also have the convolution `patches` and, where the model does, `class` and `entry_norm`."""

    pool: nn.Module | None
    """The library's attention pooling of all the tokens, as in SigLIP. Without it, the class token is read."""

    def to(self, compute: Compute) -> Self:
        if self.pool:
            self.pool.to(compute.device)
        return super().to(compute)

    def embed(self, pixels: Tensor) -> Tensor:
        """Return the tokens of normalised pixels, before the entry norm."""
        kernel = self.weights["patches.weight"]
        x = functional.conv2d(pixels, kernel, self.weights.get("patches.bias"), kernel.shape[2:]).flatten(2).mT
        if "class" in self.weights:
            x = torch.cat([self.weights["class"].expand(x.shape[0], 1, -1), x], dim=1)
        return x + self.weights["positions"]

    def encode(self, x: Tensor, start: int, changes: Changes, prompts: Tensor | None = None) -> Tensor:
        """Take the tokens that enter layer `start` to raw features [images, readings, feature width].

        There is a second reading if the changes have a `token_head`. `prompts` are those of `ImageTower`.
        """
        changes, inserted = self._ready(changes), changes.inserted
        own_tokens = x.shape[1]
        for layer in range(start, self.layers):
            if prompts is not None and layer < len(prompts):
                before = inserted if layer > changes.first else 0
                x = torch.cat([x[:, : before + own_tokens], prompts[layer].expand(x.shape[0], -1, -1)], dim=1)
            if layer == 0 and "entry_norm.weight" in self.weights:
                x = self._norm("entry_norm", x, changes)
            if changes.tokens is not None and layer >= changes.first:
                rest = x if layer == changes.first else x[:, inserted:]
                x = torch.cat([changes.tokens_before(layer, x[:, :inserted]), rest], dim=1)
            read = None
            if layer == self.layers - 1:
                read = torch.arange(inserted + (own_tokens if self.pool else 1), device=x.device)
            x = self._layer(layer, x, _EVERY_TOKEN, changes, read)

        x = self._norm("norm", x, changes)
        readings = [self._projected(self._pooled(x[:, inserted:]), changes)]
        if changes.token_head is not None:
            readings.append(x[:, :inserted].mean(dim=1) @ changes.token_head.T)
        return torch.stack(readings, dim=1)

    def features(self, pixels: Tensor) -> Tensor:
        """Return the frozen, raw features of normalised pixels."""
        return self.encode(self.embed(pixels), 0, UNCHANGED)[:, 0].float()

    def _pooled(self, x: Tensor) -> Tensor:
        if not self.pool:
            return x[:, 0]
        with FrozenProducts():
            pooled: Tensor = self.pool(x)
        return pooled
