"""Base, New and H, and the one number that a search maximises."""

from dataclasses import dataclass

# Scores have two decimals, so a tie-break under 0.01 can never overturn a difference in H.
_TIE_BREAK = 0.001


@dataclass(frozen=True)
class Score:
    """Accuracies in percent, or `None` where there is no image to score."""

    base: float | None = None
    new: float | None = None
    h: float | None = None


@dataclass(frozen=True)
class Balanced:
    """Balanced accuracies in percent, for a run with no new classes."""

    val: float
    test: float | None


@dataclass(frozen=True)
class HalfResult:
    accuracy: float
    confidence: float
    """The mean probability given to the right class."""
    balanced: float
    """The mean of the classes' recalls, over those that have images."""


def harmonic_mean(a: float, b: float) -> float:
    return 2 * a * b / (a + b) if a + b else 0.0


def score(base: HalfResult | None, new: HalfResult | None) -> Score:
    h = harmonic_mean(base.accuracy, new.accuracy) if base and new else None
    accuracies = (base.accuracy if base else None, new.accuracy if new else None, h)
    return Score(*(None if accuracy is None else round(accuracy, 2) for accuracy in accuracies))


def objective(base: HalfResult, new: HalfResult | None) -> float:
    """Return H, or without new classes the balanced accuracy. Rounding to two decimals gives that figure back.

    Confidence breaks ties: a few validation images tie often, and ASHA lets ties through.
    """
    if new is None:
        return round(base.balanced, 2) + _TIE_BREAK * base.confidence
    h = round(harmonic_mean(base.accuracy, new.accuracy), 2)
    return h + _TIE_BREAK * harmonic_mean(base.confidence, new.confidence)
