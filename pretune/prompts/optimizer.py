"""The optimiser that these methods share: SGD with momentum, an epoch of warm-up, and a cosine."""

import math

from pretune.kinds import Flag, Integer, Real
from pretune.prompts.parameter import Condition, Parameter

MOMENTUM = 0.9
WARM_UP_RATE = 1e-5

PAST_WARM_UP = Condition(
    "a method other than zeroshot, and epochs above 1", ("epochs",), lambda params: params.get("epochs", 0) > 1
)

PARAMETERS = [
    Parameter("epochs", Integer(1, 10_000), "Passes over the shots.", 50),
    Parameter(
        "lr",
        Real(0, low_allowed=False),
        "The learning rate after the first epoch, which warms up.",
        0.002,
        PAST_WARM_UP,
    ),
    Parameter("batch_size", Integer(1, 65_536), "Images a step.", 32),
    Parameter("weight_decay", Real(0), "On every trained tensor.", 5e-4),
    Parameter("balance", Flag(), "Keep classes with more shots from being favoured.", False),
]


def learning_rate(peak: float, epoch: int, epochs: int) -> float:
    """Return the published rate for an epoch counted from 1.

    The cosine starts after the warm-up but keeps the period of the whole run, so it never reaches zero.
    """
    return WARM_UP_RATE if epoch == 1 else peak / 2 * (1 + math.cos(math.pi * (epoch - 2) / epochs))
