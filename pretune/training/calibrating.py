"""Fitting a classifier's `Calibration`."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from pretune.model.calibration import Calibration

# The examples that tell unknown images: so many in all, or with many classes so many of each.
_EXAMPLES, _EXAMPLES_A_CLASS = 5000, 8
_HANDICAP_SHARE = 0.5
# Copies say nothing of how near a new image comes. They lie within this cosine distance, or far nearer than the rest.
_COPY, _GAP, _MOST_COPIES = 5e-4, 0.4, 32
_AT_ONCE = 1024
_LOG_TEMPERATURES = (math.log(1e-2), math.log(1e4))


def calibration_of(temperature: float, features: Tensor, labels: Tensor, groups: Tensor, marks: Tensor) -> Calibration:
    """The features are those of all the images that the classifier was fitted on."""
    kept = _spread_over_classes(labels)
    examples = features[kept].half()
    handicaps, usual = _handicaps_and_nearness(examples.float(), labels[kept], groups[kept])
    return Calibration(torch.tensor([temperature]), examples, labels[kept], handicaps, usual, marks.flatten().unique())


def fit_temperature(logits: Tensor, labels: Tensor, groups: int) -> float:
    """Return the one under which held-out labels are likeliest (Guo et al., 2017).

    As in Platt's scaling, about one of so many groups is counted for the best wrong class. Otherwise a few images
    without a mistake would make the classifier certain of everything.
    """
    from scipy.optimize import minimize_scalar  # which the workers of other searches need not load

    rivals = logits.scatter(1, labels[:, None], -math.inf).argmax(dim=1)
    doubt = 1 / (groups + 2)

    def loss(log_temperature: float) -> float:
        scores = (logits.double() / math.exp(log_temperature)).log_softmax(dim=1)
        return ((1 - doubt) * functional.nll_loss(scores, labels) + doubt * functional.nll_loss(scores, rivals)).item()

    return math.exp(minimize_scalar(loss, bounds=_LOG_TEMPERATURES, method="bounded").x)


def _spread_over_classes(labels: Tensor) -> Tensor:
    """Return the places of the examples: each class's first before any class's second, in a shuffled order."""
    shuffled = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    by_class, sizes = shuffled[labels[shuffled].argsort(stable=True)], labels.bincount()
    turns = torch.arange(len(labels)) - (sizes.cumsum(0) - sizes)[labels[by_class]]
    return by_class[turns.argsort(stable=True)][: max(_EXAMPLES, _EXAMPLES_A_CLASS * len(sizes))]


def _handicaps_and_nearness(examples: Tensor, labels: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
    """Each example's nearness is what it would be for a new image: its group has no part in the handicaps either."""
    neighbours = []
    for similarities, _ in _similarities(examples, labels, groups):
        closest, at = similarities.max(dim=1)
        neighbours.append((closest, groups[at], similarities.where(groups != groups[at, None], -1).amax(dim=1)))
    closest, closest_group, next_closest = map(torch.cat, zip(*neighbours, strict=True))
    nearness = []
    for similarities, own in _similarities(examples, labels, groups):
        others_closest = closest.where((closest_group != own[:, None]) | (next_closest < 0), next_closest)
        nearness.append((similarities - _HANDICAP_SHARE * others_closest).amax(dim=1))
    return _HANDICAP_SHARE * closest, torch.cat(nearness)


def _similarities(examples: Tensor, labels: Tensor, groups: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield rows of the matrix with their groups. It has -1 within a group, and between features that are copies."""
    ranks = torch.arange(min(_MOST_COPIES, len(examples) - 1))
    batches = (each.split(_AT_ONCE) for each in (examples, labels.bincount()[labels], groups))
    for some, sizes, own in zip(*batches, strict=True):
        distances = (1 - some @ examples.T).clamp(min=_COPY)
        nearest = distances.topk(len(ranks) + 1, dim=1, largest=False).values
        # Neighbours before a wide gap are near-copies, unless they are most of the class.
        before_gap = (nearest[:, :-1] < _GAP * nearest[:, 1:]) & (2 * ranks < sizes[:, None] - 1)
        reach = nearest[:, :-1].where(before_gap, _COPY).amax(dim=1, keepdim=True)
        yield (1 - distances).where((distances > reach) & (groups != own[:, None]), -1), own
