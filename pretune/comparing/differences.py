"""Two sides' scores on their common images, and how surely they differ."""

from dataclasses import dataclass
from statistics import fmean
from typing import Self

import numpy as np

from pretune.comparing.matching import Match
from pretune.comparing.sittings import Answers
from pretune.runs.decision.intervals import Floats, ImageNoise, contributions, difference_interval
from pretune.runs.records import Listing


@dataclass(frozen=True)
class Difference:
    """One score of both sides, in percent."""

    a: float
    """The first side's score."""
    b: float
    """The second side's score."""
    difference: float
    """The first score less the second."""
    low: float
    """The lower end of the 95% interval of that difference."""
    high: float
    """The upper end of the 95% interval of that difference."""
    within_noise: bool
    """Whether the difference could be chance, because its interval includes 0."""

    @classmethod
    def of(cls, datasets: "list[PairedAnswers]", metric: str) -> Self:
        """With several data sets, each seed's score is its mean over them."""
        scores, noises = [], []
        for each in datasets:
            ours, theirs = each.contributions(metric)
            scores.append([ours.sum(axis=1), theirs.sum(axis=1)])
            noises.append(ImageNoise.of((ours - theirs).mean(axis=0), each.listing, metric))
        a, b = np.mean(scores, axis=0)
        by_seed = (a - b).tolist()
        low, high = map(_rounded, difference_interval(by_seed, ImageNoise.of_mean(noises)))
        return cls(_rounded(a.mean()), _rounded(b.mean()), _rounded(fmean(by_seed)), low, high, low <= 0 <= high)


@dataclass(frozen=True)
class PairedAnswers:
    """Both sides' answers on one data set's common images, seed by seed."""

    listing: Listing
    a: list[Answers]
    b: list[Answers]

    @classmethod
    def of(cls, match: Match) -> Self:
        ours, theirs = map(list, zip(*match.places, strict=True))
        return cls(match.listing, match.a.answers(ours), match.b.answers(theirs))

    @property
    def metrics(self) -> list[str]:
        """The scores that these answers give, the usual one first."""
        listing = self.listing
        if listing.base_count == len(listing.classes):
            return ["balanced"]
        if not listing.base_count:
            return ["all"]
        metrics = sorted({"base" if label < listing.base_count else "new" for label in listing.labels})
        if metrics == ["base", "new"]:
            metrics.insert(0, "h")
        if all(each.among_all is not None for each in (*self.a, *self.b)):
            metrics.append("all")
        return metrics

    def contributions(self, metric: str) -> tuple[Floats, Floats]:
        """Return what each image adds to each side's score, as [seeds, images]."""
        labels = np.array(self.listing.labels)

        def of(answers: Answers) -> Floats:
            right = answers.among_all if metric == "all" else answers.in_half
            assert right is not None
            return contributions(np.where(right, labels, -1), self.listing, metric)

        return np.array([*map(of, self.a)]), np.array([*map(of, self.b)])


def _rounded(value: float) -> float:
    return round(float(value), 2) + 0.0  # which is never minus zero
