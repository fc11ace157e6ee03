"""What a trial leaves behind, epoch by epoch and at its end."""

from dataclasses import dataclass

from pretune.data.provenance import Provenance
from pretune.training.scores import Balanced, Score

PROMPT_FILE = "prompt.safetensors"


class DivergedError(ArithmeticError):
    """Training produced a number that is not finite."""


@dataclass(frozen=True)
class Point:
    """The state after an epoch. Zero-shot has one point, at epoch 0."""

    epoch: int
    loss: float | None
    val: Score | None = None
    objective: float | None = None


@dataclass(frozen=True)
class Cost:
    """Of one image. A multiply-add counts as two FLOPs."""

    flops: int = 0
    milliseconds: float = 0.0


@dataclass(frozen=True)
class Outcome:
    val: Score
    test: Score
    objective: float
    trainable_parameters: int
    views: int
    """How many views of each shot were seen. Fewer than the epochs approximates a fresh view every epoch."""
    balanced: Balanced | None
    provenance: Provenance
    cost: Cost | None = None
