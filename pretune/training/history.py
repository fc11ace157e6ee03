"""What a trial leaves behind, epoch by epoch and at its end."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import TYPE_CHECKING

from pretune.data.provenance import Provenance
from pretune.training.scores import Balanced, Score, mean_accuracy, mean_score

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

TOO_COSTLY = "It takes more than max_gflops allows"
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
    """What it takes to classify one more image among all the classes.

    That is the image tower, and any pass through the text tower for that image. A video counts as one frame.
    """

    flops: int = 0
    """The floating-point operations in matrix products and convolutions. A multiply-add counts as two."""
    milliseconds: float = 0.0
    """One measurement on a batch of one, beside whatever else was running. In a search, the unprompted image tower is
    timed only once, on all the cores of the search's own process. So compare methods by `flops`.
    """


@dataclass(frozen=True)
class CurvePoint:
    """The cross-validated balanced accuracy of a fit to so many images."""

    images: int
    balanced: float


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
    fitted_images: int | None = None
    """After cross-validation, how many the prompt was fitted to."""
    learning_curve: list[CurvePoint] = field(default_factory=list)


@dataclass(frozen=True)
class HeldOut:
    """For each of some images, the calibrated answer of a model that never saw it."""

    predicted: "NDArray[np.int32]"
    confidence: "NDArray[np.float32]"
    of_label: "NDArray[np.float32]"
    """The probability of the label that the data gives it."""


@dataclass(frozen=True)
class Product:
    """All that a run leaves for one data set."""

    outcome: Outcome
    prompt: bytes | None
    predicted: list[int]
    """The class that each test image was given, among its own half's, as a place in all the classes."""
    held_out: HeldOut | None = None
    """After cross-validation, of the shots and then the test images."""
    among_all: list[int] = field(default_factory=list)
    """The class that each test image was given among all the classes, if that is the objective."""


def mean_point(points: Sequence[Point]) -> Point:
    losses = [point.loss for point in points if point.loss is not None]
    scores = [point.val for point in points if point.val]
    objectives = [point.objective for point in points if point.objective is not None]
    return Point(
        points[0].epoch,
        fmean(losses) if losses else None,
        mean_score(scores) if scores else None,
        fmean(objectives) if objectives else None,
    )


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
        fitted_images=outcomes[0].fitted_images if len(outcomes) == 1 else None,
        learning_curve=outcomes[0].learning_curve if len(outcomes) == 1 else [],
        provenance=Provenance.of_all([each.provenance for each in outcomes]),
        cost=Cost(round(fmean(each.flops for each in costs)), round(fmean(each.milliseconds for each in costs), 2))
        if costs
        else None,
    )
