"""How far a mean difference in accuracy would move with other seeds and with other test images.

The images of a group are right or wrong together, so every interval counts groups.
"""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, stdev
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from pretune.runs.records import Listing

_MISSES = 0.05  # of a 95% interval
Z_95 = NormalDist().inv_cdf(1 - _MISSES / 2)
"""How many standard errors a 95% interval reaches either way."""
_ROUNDING = 1e-9

Floats = NDArray[np.float64]
Numbers = NDArray[np.int64]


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
    return round(100 * max(0.0, middle - reach), 2), round(100 * min(1.0, middle + reach), 2)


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
