"""How good a classifier is, by the answers of models that never saw the images."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from pretune.data.listing import Listing
from pretune.decision.comparison import effective_count, share_interval
from pretune.results import Predictions, Rounded

_BINS = 10

Labels = NDArray[np.int64]


@dataclass(frozen=True)
class Estimate:
    """A balanced accuracy in percent, with its 95% interval."""

    balanced: float
    """The balanced accuracy, which is the mean of the classes' recalls."""
    low: float
    """The lower end of the 95% interval."""
    high: float
    """The upper end of the 95% interval."""
    images: int
    """The number of images that it rests on."""
    classes: int
    """The number of classes that have any of those images."""
    groups: int
    """The number of groups that those images form. The interval counts these."""

    @classmethod
    def of(cls, predicted: Labels, labels: Labels, groups: Labels) -> Self:
        """Wilson's interval, for as many independent images as would give the mean recall the same variance."""
        weights = 1 / np.bincount(labels)[labels]
        share = float(np.average(predicted == labels, weights=weights))
        low, high = share_interval(share, effective_count(weights, groups))
        return cls(Rounded(100 * share), low, high, len(labels), len(np.unique(labels)), len(np.unique(groups)))


def recalls(predicted: Labels, labels: Labels, groups: Labels) -> dict[int, Estimate]:
    """Return the recall of each class that has images, by its label."""
    members = np.split(labels.argsort(kind="stable"), np.bincount(labels).cumsum()[:-1])
    return {
        label: Estimate.of(predicted[own], labels[own], groups[own]) for label, own in enumerate(members) if len(own)
    }


@dataclass(frozen=True)
class Quality:
    """How good a cross-validated classifier is."""

    test: Estimate | None
    """The test score of the winning configuration, fitted without the test images. Those had no say in any choice."""
    cross_validated: Estimate
    """The score on the held-out folds. It rests on more images, but the winner was chosen by it."""
    calibration_error: float
    """The mean gap between the classifier's confidence and its accuracy, from 0 to 1."""
    classes: int
    """The number of classes."""
    fitted_images: int
    """The number of images that the final classifier was fitted on."""
    suspected_labels: int
    """The number of images for which another label is likelier than their own."""


@dataclass(frozen=True)
class Bin:
    """The answers of about one confidence."""

    confidence: float
    accuracy: float
    images: int


@dataclass(frozen=True)
class Review:
    """A classifier's held-out predictions on all of a data set's images: the pool's, and then the test images."""

    listing: Listing
    held_out: Predictions

    @cached_property
    def images(self) -> list[str]:
        return self.listing.with_pool.images

    @cached_property
    def labels(self) -> Labels:
        return np.array(self.listing.with_pool.labels, np.int64)

    @cached_property
    def groups(self) -> Labels:
        return np.array(self.listing.with_pool.test_groups, np.int64)

    @property
    def predicted(self) -> Labels:
        return self.held_out.predicted

    @property
    def confidence(self) -> NDArray[np.float32]:
        assert self.held_out.confidence is not None
        return self.held_out.confidence

    @property
    def of_label(self) -> NDArray[np.float32]:
        assert self.held_out.of_label is not None
        return self.held_out.of_label

    def quality(self, fitted_images: int) -> Quality:
        pooled, predicted, labels, groups = len(self.listing.pool), self.predicted, self.labels, self.groups
        test = Estimate.of(predicted[pooled:], labels[pooled:], groups[pooled:]) if self.listing.images else None
        validated = Estimate.of(predicted[:pooled], labels[:pooled], groups[:pooled])
        error = calibration_error(self.confidence, predicted == labels)
        return Quality(test, validated, round(error, 4), len(self.listing.classes), fitted_images, len(self.suspects))

    def confusions(self) -> Counter[tuple[int, int]]:
        """Count the images by their label and their answer."""
        return Counter(zip(self.labels.tolist(), self.predicted.tolist(), strict=True))

    @cached_property
    def suspects(self) -> list[int]:
        """The images that have a likelier label than their own, from the highest odds down."""
        wrong = np.flatnonzero(self.predicted != self.labels)
        odds_against = self.of_label[wrong] / self.confidence[wrong]
        return [*map(int, wrong[odds_against.argsort(kind="stable")])]


def reliability(confidence: NDArray[np.float32], is_right: NDArray[np.bool_]) -> list[Bin]:
    places = np.minimum((confidence * _BINS).astype(int), _BINS - 1)
    members = (places == place for place in np.unique(places))
    return [Bin(float(confidence[each].mean()), float(is_right[each].mean()), int(each.sum())) for each in members]


def calibration_error(confidence: NDArray[np.float32], is_right: NDArray[np.bool_]) -> float:
    """Return the mean gap between confidence and accuracy, over bins of equal width."""
    bins = reliability(confidence, is_right)
    return sum(each.images * abs(each.confidence - each.accuracy) for each in bins) / len(confidence)
