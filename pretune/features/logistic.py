"""Logistic regression on features, with all classes weighing alike."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from pretune.backbone.compute import product
from pretune.features.axes import principal_axes

_FEWEST_STEPS, _MOST_STEPS = 12, 200
# In multiply-adds: what a fit may take, and what a logit's softmax is worth.
_WORK, _SOFTMAX_WORK = 20_000_000_000, 300
_CURVATURE, _LEAST_CURVATURE = 0.3, 1e-9
# Below this, probabilities become subnormal numbers, on which a processor is many times slower.
_LEAST_SCORE = -40


def with_ones(features: Tensor) -> Tensor:
    """Append a column of ones, whose weights are the biases."""
    return functional.pad(features, (0, 1), value=1)


def fit_logistic(features: Tensor, labels: Tensor, classes: int, penalties: Iterable[float]) -> Iterator[Tensor]:
    """Yield weights [width + 1, classes] for features `with_ones`, under each L2 penalty. That spares the biases.

    Each fit starts from the one before. It works in coordinates that even out the loss's curvature, where twenty steps
    come as near as two hundred would otherwise. So large problems get fewer steps.
    """
    shares = 1 / labels.bincount()[labels]
    shares = shares / shares.sum()
    of_bias = with_ones(torch.zeros_like(features[:1, :-1]))  # the weights lie in the span of the rows and of this
    spreads, axes = principal_axes(torch.cat([features * shares.sqrt()[:, None], of_bias / len(features)]))
    turned, weight = product(features, axes.float()), features.new_zeros(len(spreads), classes)
    work = len(features) * classes * (features.shape[1] + _SOFTMAX_WORK)
    steps = min(max(_WORK // work, _FEWEST_STEPS), _MOST_STEPS)
    for penalty in penalties:
        scales = (_CURVATURE / classes * spreads + penalty + _LEAST_CURVATURE).rsqrt().float()[:, None]
        problem = _Problem(turned, labels, shares, axes[-1].float(), penalty)
        weight = _minimised(problem, weight, scales, steps)
        yield axes.float() @ weight


@dataclass(frozen=True)
class _Problem:
    """The loss, of weights along the features' principal axes."""

    features: Tensor
    labels: Tensor
    shares: Tensor
    bias: Tensor
    """The direction that the biases have there."""
    penalty: float

    def loss_and_gradient(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        scores, rows = product(self.features, weight).log_softmax(dim=1), torch.arange(len(self.labels))
        penalised = weight - self.bias[:, None] * (self.bias @ weight)
        loss = self.penalty / 2 * penalised.square().sum() - self.shares @ scores[rows, self.labels]
        errors = scores.clamp_(min=_LEAST_SCORE).exp_()
        errors[rows, self.labels] -= 1
        return loss, product(self._weighted, errors) + self.penalty * penalised

    @cached_property
    def _weighted(self) -> Tensor:
        return (self.features.T * self.shares).contiguous()


def _minimised(problem: _Problem, start: Tensor, scales: Tensor, steps: int) -> Tensor:
    scaled = start / scales
    optimizer = torch.optim.LBFGS([scaled], max_iter=steps, history_size=10, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        value, gradient = problem.loss_and_gradient(scales * scaled)
        scaled.grad = scales * gradient
        return value

    optimizer.step(loss)
    return scales * scaled
