"""The Transformer of PRE's ablations: post-norm layers with two heads and a feed-forward width of 2048."""

import torch
from torch import Tensor, nn

from pretune.prompts.parameter import Params


class SinusoidalPositions(nn.Module):
    """Inside the encoder, unlike the reference's: their amplitude of 1 would swamp the context in the skip."""

    def forward(self, context: Tensor) -> Tensor:
        length, width = context.shape
        rates = 10_000 ** (-torch.arange(0, width, 2, device=context.device) / width)
        angles = torch.arange(length, device=context.device)[:, None] * rates
        return context + torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)


def build(width: int, params: Params) -> nn.Module:
    positions = [SinusoidalPositions()] if params.get("positions") else []
    layers = [nn.TransformerEncoderLayer(width, 2, 2048, params["dropout"]) for _ in range(params["layers"])]
    return nn.Sequential(*positions, *layers)
