"""The one paired difference: of two sides' scores, with how far other seeds and other images would move it.

The images of a group are right or wrong together, so every interval counts groups.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean, stdev
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from pretune.data.listing import Listing
from pretune.results import Predictions, Rounded, exact

_MISSES = 0.05  # of a 95% interval
Z_95 = NormalDist().inv_cdf(1 - _MISSES / 2)
"""How many standard errors a 95% interval reaches either way."""
_ROUNDING = 1e-9

Floats = NDArray[np.float64]
Numbers = NDArray[np.int64]


@dataclass(frozen=True)
class Comparison:
    """One score of two sides, in percent."""

    a: float
    """The first side's score."""
    b: float
    """The second side's score."""
    difference: float
    """The first score less the second."""
    low: float | None
    """The lower end of the 95% interval of that difference."""
    high: float | None
    """The upper end of the 95% interval of that difference."""
    within_noise: bool
    """Whether the difference could be chance, because its interval includes 0 or is not known."""


@dataclass(frozen=True)
class Paired:
    """Two sides' predictions on one data set's images, seed by seed."""

    listing: Listing
    a: list[Predictions]
    b: list[Predictions]

    @property
    def metrics(self) -> list[str]:
        """The scores that these give, the usual one first."""
        listing = self.listing
        if listing.base_count == len(listing.classes):
            return ["balanced"]
        if not listing.base_count:
            return ["all"]
        metrics = sorted({"base" if label < listing.base_count else "new" for label in listing.labels})
        if metrics == ["base", "new"]:
            metrics.insert(0, "h")
        return [*metrics, "all"] if self.can_score("all") else metrics

    def can_score(self, metric: str) -> bool:
        return metric != "all" or all(each.among_all is not None for each in (*self.a, *self.b))

    def contributions(self, metric: str) -> Floats:
        """Return what each image adds to each side's score, as [sides, seeds, images]."""

        def of(predictions: Predictions) -> Floats:
            predicted = predictions.among_all if metric == "all" else predictions.predicted
            assert predicted is not None
            return contributions(predicted, self.listing, metric)

        return np.array([[*map(of, side)] for side in (self.a, self.b)])

    def differences(self, metric: str) -> Floats:
        """Return what each image adds to the mean difference."""
        ours, theirs = self.contributions(metric)
        return np.asarray((ours - theirs).mean(axis=0))


def compare(
    datasets: Sequence[Paired],
    metric: str,
    *,
    scores: Sequence[tuple[float, float]] = (),
    among: int = 1,
    mcnemar: bool = False,
) -> Comparison:
    """Compare two sides over their seeds. With several data sets, each seed's score is its mean over them.

    Each seed's two `scores` come from the predictions, unless they are given. Without predictions there is no interval.
    The interval is so wide that it holds `among` so many together. With `mcnemar`, it is as in McNemar's test, which
    covers the images alone, and which a few groups cannot make certain.
    """
    if scores:
        pairs = np.array([[*map(exact, pair)] for pair in scores])
    else:
        pairs = np.mean([each.contributions(metric).sum(axis=2) for each in datasets], axis=0).T
    by_seed = (pairs[:, 0] - pairs[:, 1]).tolist()
    a, b, difference = map(Rounded, (*pairs.mean(axis=0), fmean(by_seed)))
    if not datasets:
        return Comparison(a, b, difference, None, None, within_noise=True)
    if mcnemar:
        by_group = [np.bincount(each.listing.test_groups, each.differences(metric)) for each in datasets]
        reach = Z_95 * math.sqrt(sum((each**2).sum() for each in by_group)) / len(datasets)
        ends = fmean(by_seed) - reach, fmean(by_seed) + reach
    else:
        noises = [ImageNoise.of(each.differences(metric), each.listing, metric) for each in datasets]
        ends = difference_interval(by_seed, ImageNoise.of_mean(noises), among)
    low, high = map(Rounded, ends)
    return Comparison(a, b, difference, low, high, within_noise=low <= 0 <= high)


class ImageNoise(NamedTuple):
    """How much a paired difference owes to the choice of test images."""

    variance: float
    worth: float
    """The number of independent and equally weighted images that the test is worth."""

    @classmethod
    def of(cls, differences: Floats, listing: Listing, metric: str) -> Self:
        """The `differences` are those between two sides' `contributions`."""
        labels, groups = np.array(listing.labels), np.array(listing.test_groups)
        weights = contributions(labels, listing, metric)
        return cls(_variance_of_sum(differences, labels, groups), effective_count(weights, groups))

    @classmethod
    def of_mean(cls, datasets: Sequence[Self]) -> Self:
        squared = len(datasets) ** 2
        return cls(
            sum(each.variance for each in datasets) / squared, squared / sum(1 / each.worth for each in datasets)
        )


def difference_interval(by_seed: Sequence[float], images: ImageNoise, comparisons: int = 1) -> tuple[float, float]:
    """Return an interval around the mean difference, such that so many of them all hold 95% of the time (Bonferroni).

    Student's interval over the seeds and a normal one over the images add in quadrature. More seeds shrink only the
    first, since all are scored on the same images. As in Bonett and Price (2012), the images are joined by one that
    each side alone gets right, so that a few which agree make nothing certain.
    """
    from scipy.special import stdtrit  # which `predict` should not wait for

    quantile, count, mean = 1 - _MISSES / comparisons / 2, len(by_seed), fmean(by_seed)
    seeds = float(stdtrit(count - 1, quantile)) * stdev(by_seed) / math.sqrt(count) if count > 1 else 0.0
    share = images.worth / (images.worth + 2)
    error = share * math.sqrt(images.variance + 2 * (100**2 + share * mean**2) / images.worth**2)
    reach = math.hypot(seeds, NormalDist().inv_cdf(quantile) * error)
    return max(-100.0, min(mean, share * mean - reach)), min(100.0, max(mean, share * mean + reach))


def effective_count(weights: Floats, groups: Numbers) -> float:
    """Return how many independent images of equal weight would give a mean of these as little variance (Kish)."""
    return float(weights.sum() ** 2 / np.sum(np.bincount(groups, weights) ** 2))


def share_interval(share: float, count: float) -> tuple[float, float]:
    """Return Wilson's 95% interval, in percent, for a share of so many independent images."""
    middle = (share + Z_95**2 / (2 * count)) / (1 + Z_95**2 / count)
    reach = Z_95 * math.sqrt(share * (1 - share) / count + Z_95**2 / (4 * count**2)) / (1 + Z_95**2 / count)
    return Rounded(100 * max(0.0, middle - reach)), Rounded(100 * min(1.0, middle + reach))


def contributions(predicted: NDArray[np.int64], listing: Listing, metric: str = "h") -> Floats:
    """Return what each test image adds to a score (to H, to first order), or without new classes to balanced accuracy.

    For `all`, the predictions must be those among all the classes.
    """
    labels = np.array(listing.labels)
    right, is_base = 100.0 * (predicted == labels), labels < listing.base_count
    if listing.base_count == len(listing.classes):
        sizes = np.bincount(labels)
        return np.asarray(right / sizes[labels] / np.count_nonzero(sizes))
    if metric != "h":
        counts = {"base": is_base, "new": ~is_base, "all": np.ones_like(is_base)}[metric]
        return np.asarray(right * counts / counts.sum())
    base, new = right[is_base].mean(), right[~is_base].mean()
    if not base + new:
        return np.zeros(len(labels))
    slopes = np.where(is_base, new**2 / is_base.sum(), base**2 / (~is_base).sum())
    return np.asarray(right * 2 * slopes / (base + new) ** 2)


def _variance_of_sum(values: Floats, labels: Numbers, groups: Numbers) -> float:
    """Return it over test sets with as many groups of each class. A class's only group counts with its whole square.

    So do all the groups, if no class shows any spread.
    """
    counts = np.bincount(np.unique([labels, groups], axis=1)[0])[labels]
    means = np.bincount(labels, values)[labels] / np.bincount(labels)[labels]
    deviations = np.where(counts > 1, (values - means) * np.sqrt(counts / np.maximum(counts - 1, 1)), values)
    variance, whole = (float(np.sum(np.bincount(groups, each) ** 2)) for each in (deviations, values))
    return variance if variance > _ROUNDING else whole
