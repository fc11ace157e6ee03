"""What a trial leaves behind, epoch by epoch and at its end."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

from pretune.data.provenance import Provenance
from pretune.training.scores import Balanced, Score, mean_accuracy, mean_score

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
    """A run's scores and costs when it ended."""

    val: Score
    test: Score
    objective: float
    trainable_parameters: int
    views: int
    """How many views of each shot were seen. Fewer than the epochs approximates a fresh view every epoch."""
    balanced: Balanced | None
    provenance: Provenance
    cost: Cost | None = None
    chosen: dict[str, float] = field(default_factory=dict)
    """What the parameters that were `auto` came to. A mean over data sets has none."""


@dataclass(frozen=True)
class Product:
    """All that a run leaves for one data set."""

    outcome: Outcome
    prompt: bytes | None
    predicted: list[int]
    """The class that each test image was given, among its own half's, as a place in all the classes."""


def mean_outcome(outcomes: Sequence[Outcome]) -> Outcome:
    """Sum up one configuration's outcomes on several data sets."""
    balanced = [each.balanced for each in outcomes if each.balanced]
    costs = [each.cost for each in outcomes if each.cost]
    return replace(
        outcomes[0],
        val=mean_score([each.val for each in outcomes]),
        test=mean_score([each.test for each in outcomes]),
        objective=fmean(each.objective for each in outcomes),
        views=max(each.views for each in outcomes),
        balanced=Balanced(
            round(fmean(each.val for each in balanced), 2), mean_accuracy([each.test for each in balanced])
        )
        if balanced
        else None,
        chosen=outcomes[0].chosen if len(outcomes) == 1 else {},
        provenance=Provenance.of_all([each.provenance for each in outcomes]),
        cost=Cost(round(fmean(each.flops for each in costs)), round(fmean(each.milliseconds for each in costs), 2))
        if costs
        else None,
    )
