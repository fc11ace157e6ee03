"""PRE's own encoder is an LSTM of half the context's width in each direction.

At width d it has the released code's 6d² + 8d parameters, and not the paper's 3d². That is 1,576,960 at width 512.
`dropout` acts between layers, so it does not apply when there is only one.
"""

from typing import Any

from pretune.parts.core.lazy import Module, Tensor, nn
from pretune.parts.core.parameter import Condition
from pretune.parts.encoders import Encoder, dropout_parameter, layers_parameter

# An LSTM drops out between layers.
_STACKED = Condition("layers above 1", ("layers",), lambda params: params["layers"] > 1)


class BiLstm(Encoder):
    """An LSTM of half the width in each direction, with the two outputs joined."""

    name = "bilstm"

    layers = layers_parameter(1)
    dropout = dropout_parameter(0.05, when=_STACKED)

    def network(self, width: int) -> Module:
        return nn.LSTM(width, width // 2, self.layers, dropout=self.dropout or 0.0, bidirectional=True)

    def for_lone_tokens(self, steps: int) -> Module | None:
        from pretune.parts.encoders._lone_tokens import LoneLstms

        return LoneLstms(self.weights, steps) if self.layers == 1 else None

    def encode(self, network: Module, tokens: Tensor) -> Any:
        states, _ = network(tokens)
        return states
