"""The MLP of PRE's ablations is a linear layer to the width `bottleneck`, a ReLU, and a linear layer back.

By default it has 66,112 parameters at width 512. With several `layers`, each block has weights of its own, where the
released code's "MLP2" applies one block twice.
"""

from pretune.kinds import Integer
from pretune.parts.core.lazy import Module, nn
from pretune.parts.core.parameter import Parameter
from pretune.parts.encoders import Encoder, dropout_parameter, layers_parameter


class Mlp(Encoder):
    """Unlike the reference's, stacked blocks have weights of their own."""

    name = "mlp"
    order = Encoder.order - 1  # a seed's trials depend on `bottleneck` being sampled before `layers`

    bottleneck = Parameter(64, "The MLP's hidden width.", kind=Integer(1, 4096))
    layers = layers_parameter(1)
    dropout = dropout_parameter(0.0)

    def network(self, width: int) -> Module:
        return nn.Sequential(*(self._block(width) for _ in range(self.layers)))

    def _block(self, width: int) -> Module:
        hidden = self.bottleneck
        return nn.Sequential(nn.Linear(width, hidden), nn.ReLU(), nn.Dropout(self.dropout), nn.Linear(hidden, width))
