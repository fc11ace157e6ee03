"""The schedule that these methods share: an epoch of warm-up, and then a cosine."""

import math

from pretune.kinds import Integer, Real
from pretune.parts.core.parameter import Condition, Parameter
from pretune.parts.core.part import Part

WARM_UP_RATE = 1e-5
PAST_WARM_UP = Condition("epochs above 1", ("epochs",), lambda params: params["epochs"] > 1)


class Schedule(Part):
    """How long and how fast any optimiser trains."""

    name = "schedule"
    order = 60

    epochs = Parameter(50, "Passes over the shots.", kind=Integer(1, 10_000))
    lr = Parameter(
        0.002,
        "The learning rate after the first epoch, which warms up.",
        when=PAST_WARM_UP,
        kind=Real(0, low_allowed=False),
    )
    batch_size = Parameter(32, "Images a step.", kind=Integer(1, 65_536))
    weight_decay = Parameter(5e-4, "On every trained tensor.", kind=Real(0))

    def learning_rate(self, epoch: int) -> float:
        return scheduled_rate(epoch, self.epochs, self.lr)


def scheduled_rate(epoch: int, epochs: int, peak: float) -> float:
    """As published, the cosine starts after the warm-up but has the whole run's period, so it never reaches 0."""
    if epoch == 1:
        return WARM_UP_RATE
    return peak / 2 * (1 + math.cos(math.pi * (epoch - 2) / epochs))
