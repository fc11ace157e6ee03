"""The obvious rival to a prompt: logistic regression on the same cached features, which ignores the class names."""

import torch
from torch import Tensor

from pretune.backbone.compute import Compute
from pretune.features.logistic import fit_logistic, with_ones
from pretune.training.evaluation import evaluate_half
from pretune.training.history import Outcome, Product
from pretune.training.scores import Balanced, HalfResult, objective, score
from pretune.training.task import Split, Task

# From strong to weak, so that each fit starts near its end. The features have unit length.
_PENALTIES = [10.0**-power for power in range(2, 9)]
_ITERATIONS = 200


def fit_probe(task: Task, compute: Compute) -> Product:
    """Train on every view of every shot, with all classes weighing alike. Validation images choose the L2 penalty."""
    views = [_features(task.train, view, compute) for view in range(len(task.train.views))]
    features, labels = torch.cat(views), torch.tensor(task.train.labels, device=compute.device).repeat(len(views))
    weight = features.new_zeros(features.shape[1], len(task.classes.names))
    fits = []
    for penalty in _PENALTIES:
        weight = fit_logistic(weight, features, labels, penalty, _ITERATIONS)
        val = _scored(weight, task.val, compute)
        assert val
        fits.append((objective(val, None), val, weight))
    best, val, weight = max(fits, key=lambda fit: fit[0])
    test = _scored(weight, task.test, compute)
    balanced = Balanced(round(val.balanced, 2), round(test.balanced, 2) if test else None)
    provenance = compute.stamp(task.provenance)
    scores = [score(each, None, each.accuracy if each else None) for each in (val, test)]
    outcome = Outcome(scores[0], scores[1], best, weight.numel(), len(views), balanced, provenance)
    return Product(outcome, None, test.predicted if test else [])


def _scored(weight: Tensor, split: Split, compute: Compute) -> HalfResult | None:
    return evaluate_half(_features(split, 0, compute) @ weight, torch.tensor(split.labels))


def _features(split: Split, view: int, compute: Compute) -> Tensor:
    return with_ones(torch.tensor(split.views[view].features, device=compute.device))
