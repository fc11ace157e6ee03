"""Logistic regression on features, with all classes weighing alike."""

import torch
from torch import Tensor
from torch.nn import functional


def with_ones(features: Tensor) -> Tensor:
    """Append a column of ones, whose weights are the biases."""
    return functional.pad(features, (0, 1), value=1)


def fit_logistic(start: Tensor, features: Tensor, labels: Tensor, penalty: float, iterations: int) -> Tensor:
    """Return weights [width + 1, classes] for features `with_ones`. The L2 penalty spares the biases."""
    weight, shares = start.clone().requires_grad_(), 1 / labels.bincount(minlength=start.shape[1]).clamp(min=1)
    optimizer = torch.optim.LBFGS([weight], max_iter=iterations, history_size=20, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        value = functional.cross_entropy(features @ weight, labels, shares) + penalty / 2 * weight[:-1].square().sum()
        value.backward()
        return value.detach()

    optimizer.step(loss)
    return weight.detach()
