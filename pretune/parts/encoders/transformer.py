"""The Transformer of PRE's ablations has post-norm layers with two heads and a feed-forward width of 2048.

With the default of two layers, it has 6,304,768 parameters at width 512. Unlike in PRE's released code, the sinusoidal
`positions` are optional, and stay out of the residual connection.
"""

from typing import Any

from pretune.parts.core.lazy import Module, Tensor, nn, torch
from pretune.parts.core.parameter import Parameter
from pretune.parts.encoders import Encoder, dropout_parameter, layers_parameter


class Transformer(Encoder):
    """Post-norm layers with two heads and a feed-forward width of 2048."""

    name = "transformer"

    layers = layers_parameter(2)
    dropout = dropout_parameter(0.05)
    positions = Parameter(True, "Add sinusoidal positions to the Transformer's input.", when={"shared": True})

    def network(self, width: int) -> Module:
        return nn.Sequential(*(nn.TransformerEncoderLayer(width, 2, 2048, self.dropout) for _ in range(self.layers)))

    def for_lone_tokens(self, steps: int) -> Module:
        from pretune.parts.encoders._lone_tokens import LoneTransformers

        return LoneTransformers(self.weights, steps)

    def encode(self, network: Module, tokens: Tensor) -> Any:
        """Unlike in the reference, positions stay inside: their amplitude of 1 would swamp the context in the skip."""
        return network(tokens + _sinusoids(tokens) if self.positions else tokens)


def _sinusoids(tokens: Tensor) -> Tensor:
    length, width = tokens.shape
    rates = 10_000 ** (-torch.arange(0, width, 2, device=tokens.device) / width)
    angles = torch.arange(length, device=tokens.device)[:, None] * rates
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)
