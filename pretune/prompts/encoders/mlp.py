"""The bottleneck MLP of PRE's ablations. Unlike the reference's, stacked blocks have weights of their own."""

from torch import nn

from pretune.prompts.parameter import Params


def build(width: int, params: Params) -> nn.Module:
    hidden = params["bottleneck"]
    blocks = [
        nn.Sequential(nn.Linear(width, hidden), nn.ReLU(), nn.Dropout(params["dropout"]), nn.Linear(hidden, width))
        for _ in range(params["layers"])
    ]
    return nn.Sequential(*blocks)
