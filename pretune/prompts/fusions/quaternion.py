"""A quaternion linear layer, and a reconstruction of QNet's fusion from it."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from pretune.prompts.fusions.plain import MetaFusion
from pretune.prompts.parameter import Params, Widths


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


def _layer(width: int, outputs: int, params: Params) -> nn.Module:
    """With the real axis zeroed, as many zeros as data go in front, so the data lies on j and k."""
    zeros = width if params["zero_real_axis"] else 0
    linear = QuaternionLinear(zeros + width, outputs, params["quaternion_init"], params["quaternion_modulus"])
    return nn.Sequential(nn.ZeroPad1d((zeros, 0)), linear)


class Joint(MetaFusion):
    def __init__(self, widths: Widths, params: Params) -> None:
        super().__init__(widths, params)
        self.layer = _layer(widths.text, widths.text, params)

    def fuse(self, context: Tensor, image: Tensor) -> Tensor:
        fused: Tensor = self.layer(context + image)
        return fused


class Separate(MetaFusion):
    def __init__(self, widths: Widths, params: Params) -> None:
        super().__init__(widths, params)
        self.text, self.image = (_layer(widths.text, widths.text // 2, params) for _ in range(2))

    def fuse(self, context: Tensor, image: Tensor) -> Tensor:
        return torch.cat([self.text(context), self.image(image)], dim=-1)
