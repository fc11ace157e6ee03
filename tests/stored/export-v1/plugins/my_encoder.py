from torch import nn

import pretune


class Gru(nn.Module):
    def __init__(self, width, hidden, gain):
        super().__init__()
        self.gru, self.out, self.gain = nn.GRU(width, hidden), nn.Linear(hidden, width), gain

    def forward(self, context):  # [tokens, width] in, and the same out
        return self.gain * self.out(self.gru(context)[0])


pretune.register_encoder("my_gru", Gru, {"hidden": 64, "gain": 1.0})
