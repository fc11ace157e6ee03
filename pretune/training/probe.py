"""The obvious rival to a prompt: logistic regression on the same cached features, which ignores the class names."""

from collections.abc import Iterator
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from pretune.backbone.compute import Compute
from pretune.features.logistic import fit_logistic, with_ones
from pretune.results import Balanced, FullResult, Predictions, Rounded, objective, score
from pretune.training.evaluator import evaluate_half
from pretune.training.task import Split, Task, image_folds

# From strong to weak, so that each fit starts near its end. The features have unit length.
_PENALTIES = [10.0**-power for power in range(2, 9)]


def fit_probe(task: Task, compute: Compute, fold_seed: int = 0) -> FullResult:
    """Train on every view of every shot, with all classes weighing alike. Validation chooses the L2 penalty."""
    validated = [fold.task for fold in image_folds(task, fold_seed)] if task.is_pooled else [task]
    labels = torch.cat([torch.tensor(each.val.labels) for each in validated])
    fits = []
    for weights in zip(*(_path(each, compute) for each in validated), strict=True):
        pairs = zip(validated, weights, strict=True)
        val = evaluate_half(torch.cat([_features(each.val, 0, compute) @ weight for each, weight in pairs]), labels)
        assert val
        fits.append((objective(val, None), val, weights[0]))
    place = max(range(len(fits)), key=lambda place: fits[place][0])
    best, val, weight = fits[place]
    if len(validated) > 1:
        weight = next(islice(_path(task, compute), place, None))
    test = evaluate_half(_features(task.test, 0, compute) @ weight, torch.tensor(task.test.labels))
    balanced = Balanced(Rounded(val.balanced), Rounded(test.balanced) if test else None)
    provenance = compute.stamp(task.provenance)
    scores = [score(each, None, each.accuracy if each else None) for each in (val, test)]
    tested = Predictions(np.array(test.predicted)) if test else None
    views = len(task.train.views)
    return FullResult(scores[0], scores[1], best, weight.numel(), views, balanced, provenance, tested=tested)


def _path(task: Task, compute: Compute) -> Iterator[Tensor]:
    """Return the weights under each penalty."""
    views = [_features(task.train, view, compute) for view in range(len(task.train.views))]
    features, labels = torch.cat(views), torch.tensor(task.train.labels, device=compute.device).repeat(len(views))
    return fit_logistic(features, labels, len(task.classes.names), _PENALTIES)


def _features(split: Split, view: int, compute: Compute) -> Tensor:
    return with_ones(torch.tensor(split.views[view].features, device=compute.device))
