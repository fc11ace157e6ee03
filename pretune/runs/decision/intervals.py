"""How far a mean difference in accuracy would move with other seeds and with other test images."""

import math
from collections.abc import Sequence
from statistics import NormalDist, stdev

import numpy as np
from numpy.typing import NDArray

from pretune.runs.records import Listing

_QUANTILE = 0.975  # of a 95% interval
Z_95 = NormalDist().inv_cdf(_QUANTILE)
"""How many standard errors a 95% interval reaches either way."""
_ROUNDING = 1e-9

Floats = NDArray[np.float64]


def half_width(differences: Sequence[float], image_variance: float) -> float:
    """Add Student's interval over the seeds' paired differences to a normal one over the images, in quadrature.

    More seeds shrink only the first part, since all of them are scored on the same images.
    """
    from scipy.special import stdtrit  # which `predict` should not wait for

    count = len(differences)
    seeds = float(stdtrit(count - 1, _QUANTILE)) * stdev(differences) / math.sqrt(count) if count > 1 else 0.0
    return math.hypot(seeds, Z_95 * math.sqrt(image_variance))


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


def variance_of_sum(values: Floats, listing: Listing) -> float:
    """Return it over test sets with as many images of each class. A class's only image counts with its whole square.

    So do all the images, if no class shows any spread: a few that agree do not make a difference certain.
    """
    labels = np.array(listing.labels)
    sizes, sums, squares = (np.bincount(labels, weights) for weights in (None, values, values**2))
    within = (sizes * squares - sums**2) / np.maximum(sizes - 1, 1)
    variance = float(np.where(sizes > 1, within, squares).sum())
    return variance if variance > _ROUNDING else float(squares.sum())
