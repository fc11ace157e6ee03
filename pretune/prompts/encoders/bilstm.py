"""PRE's own encoder: an LSTM of half the width in each direction, with the two outputs joined."""

from torch import Tensor, nn

from pretune.prompts.parameter import Params


class BiLSTM(nn.Module):
    def __init__(self, width: int, layers: int, dropout: float) -> None:
        super().__init__()
        self.lstm = nn.LSTM(width, width // 2, layers, dropout=dropout, bidirectional=True)

    def forward(self, context: Tensor) -> Tensor:
        states: Tensor = self.lstm(context)[0]
        return states


def build(width: int, params: Params) -> nn.Module:
    # An LSTM drops out between layers, so with one layer there is no such parameter.
    return BiLSTM(width, params["layers"], params.get("dropout", 0.0))
