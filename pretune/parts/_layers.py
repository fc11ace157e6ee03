"""Layers that several parts build on."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional


class QuickGelu(nn.Module):
    """CLIP's activation."""

    def forward(self, x: Tensor) -> Tensor:
        return x * torch.sigmoid(1.702 * x)


class QuaternionLinear(nn.Module):
    """Its input and output are four equal blocks: the real, i, j and k parts of a vector of quaternions."""

    def __init__(self, inputs: int, outputs: int, scale: str, modulus: str) -> None:
        super().__init__()
        self.weight = nn.Parameter(_first_weights(inputs // 4, outputs // 4, scale, modulus))  # [4, outputs, inputs]
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor) -> Tensor:
        # Multiplying by a + bi + cj + dk from the left, as a real matrix. It follows from i² = j² = k² = ijk = -1.
        a, b, c, d = self.weight
        rows = ([a, -b, -c, -d], [b, a, -d, c], [c, d, a, -b], [d, -c, b, a])
        return functional.linear(x, torch.cat([torch.cat(row, dim=1) for row in rows]), self.bias)


def _first_weights(inputs: int, outputs: int, scale: str, modulus: str) -> Tensor:
    """Return phi (cos t + u sin t), for a uniform angle t and a uniform pure unit quaternion u.

    QNet's supplement draws phi from [-sigma, sigma]. The variance that it derives, 4 sigma², needs the chi
    distribution instead, and is twelve times as large.
    """
    sigma = 1 / math.sqrt(2 * (inputs + outputs if scale == "glorot" else inputs))
    shape = (outputs, inputs)
    phi = sigma * (2 * torch.rand(shape) - 1 if modulus == "uniform" else torch.randn(4, *shape).norm(dim=0))
    angle, axis = math.pi * (2 * torch.rand(shape) - 1), functional.normalize(torch.randn(3, *shape), dim=0)
    return phi * torch.cat([angle.cos()[None], axis * angle.sin()])
