"""Base, New and H, and the one number that a search maximises."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, field
from statistics import fmean

# Scores have two decimals, so a tie-break under 0.01 can never overturn a difference in H.
_TIE_BREAK = 0.001


@dataclass(frozen=True)
class Score:
    """Accuracies in percent. Each is `null`, or in Python `None`, where there is no image to score."""

    base: float | None = None
    """The accuracy on the base classes' images, among the base names."""
    new: float | None = None
    """The accuracy on the new classes' images, among the new names."""
    h: float | None = None
    """The harmonic mean of those two: 2 Base New / (Base + New)."""
    all: float | None = None
    """The accuracy on all the images, with all the names competing. Results of format 1 lack it."""


@dataclass(frozen=True)
class Balanced:
    """Balanced accuracies in percent, for a run with no new classes."""

    val: float
    """The mean of the classes' recalls on the validation images."""
    test: float | None
    """The mean of the classes' recalls on the test images, if there are any."""


@dataclass(frozen=True)
class HalfResult:
    """How one half's images fared among that half's names."""

    accuracy: float
    confidence: float
    """The mean probability given to the right class."""
    balanced: float
    """The mean of the classes' recalls, over those that have images."""
    predicted: list[int] = field(default_factory=list)


def harmonic_mean(a: float, b: float) -> float:
    return 2 * a * b / (a + b) if a + b else 0.0


def score(base: HalfResult | None, new: HalfResult | None, among_all: float | None = None) -> Score:
    h = harmonic_mean(base.accuracy, new.accuracy) if base and new else None
    accuracies = (base.accuracy if base else None, new.accuracy if new else None, h, among_all)
    return Score(*(None if accuracy is None else round(accuracy, 2) for accuracy in accuracies))


def mean_accuracy(accuracies: Sequence[float | None]) -> float | None:
    """Return `None` if any is missing, since a mean of the others would compare with nothing."""
    present = [accuracy for accuracy in accuracies if accuracy is not None]
    return round(fmean(present), 2) if present and len(present) == len(accuracies) else None


def mean_score(scores: Sequence[Score]) -> Score:
    """H is the mean of the Hs, and not the H of the means."""
    return Score(*(mean_accuracy(column) for column in zip(*map(astuple, scores), strict=True)))


def objective(base: HalfResult, new: HalfResult | None) -> float:
    """Return H, or without a new half the balanced accuracy. Rounding to two decimals gives that figure back."""
    if new is None:
        return tie_broken(base.balanced, base.confidence)
    return tie_broken(harmonic_mean(base.accuracy, new.accuracy), harmonic_mean(base.confidence, new.confidence))


def tie_broken(accuracy: float, confidence: float) -> float:
    """A few validation images tie often, and ASHA lets ties through."""
    return round(accuracy, 2) + _TIE_BREAK * confidence
