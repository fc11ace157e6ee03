"""Ridge regression with a Gaussian kernel on features, at a cost that grows in step with the number of rows."""

from typing import NamedTuple

import torch
from torch import Tensor

from pretune.backbone.compute import product
from pretune.features.axes import principal_axes

# With more rows than the first, only about the second are centres (Nyström's method). All of them are still fitted.
_MOST_EXACT, _CENTRES = 2048, 1536
_AT_ONCE, _BAND = 4096, 384
_TINY = 1e-8
# Of the normal equations' mean diagonal. It covers their rounding in single precision.
_ROUNDING = 3e-5
# Each coordinate's spread is shrunk as if so many more shots had had the mean one.
_COORDINATE_SHOTS = 4


class KernelFit(NamedTuple):
    """It predicts `gaussian(points, centres) @ coefficients`."""

    centres: Tensor
    coefficients: Tensor
    """[centres, targets]"""
    moments: Tensor
    """The weighted sums of each target under each centre's kernel: [centres, targets]."""


def metric_of(centred: Tensor, labels: Tensor, shots: int, shrinkage: float) -> Tensor:
    """Return a map that evens out the coordinates and damps what varies within classes. Two rows end about 1 apart."""
    variances, width = centred.square().mean(dim=0), centred.shape[1]
    scales = (variances + _COORDINATE_SHOTS / shots * variances.mean() + _TINY**2).rsqrt()
    even, counts = centred * scales, labels.bincount().clamp(min=1)
    means = even.new_zeros(len(counts), width).index_add(0, labels, even) / counts[:, None]
    squares, axes = principal_axes(even - means[labels])
    floor = shrinkage / shots * squares.sum() + _TINY * len(even)
    factors = (1 + squares / floor).rsqrt()
    damping = product((axes * (factors - 1)).float(), axes.T.float())
    damping.diagonal().add_(1)
    total = (squares * factors.square()).sum() + (counts * product(means, damping).square().sum(dim=1)).sum()
    return scales[:, None] * damping / (2 * total / len(even)).clamp(min=_TINY).sqrt().float()


def gaussian(points: Tensor, centres: Tensor) -> Tensor:
    exponents = product(2 * points, centres.T)
    return exponents.sub_(points.square().sum(dim=1, keepdim=True)).sub_(centres.square().sum(dim=1)).exp_()


def fit_kernel(points: Tensor, labels: Tensor, weights: Tensor, targets: Tensor, ridge: float) -> KernelFit:
    if len(points) <= _MOST_EXACT:
        kernel = gaussian(points.double(), points.double())
        moments = kernel @ (weights[:, None] * targets).double()
        kernel.diagonal().add_(ridge / weights + _TINY)
        return KernelFit(points, torch.cholesky_solve(targets.double(), torch.linalg.cholesky(kernel)), moments)

    centres, roots = _centres(points, labels), weights.sqrt()[:, None]
    # What all the rows share is summed apart, since it would take the digits that the rest needs.
    usual = gaussian(points[:: len(points) // _CENTRES], centres).mean(dim=0)
    left = ridge * gaussian(centres.double(), centres.double())
    moments = usual.double()[:, None] * (weights @ targets).double()
    sums, scatter = torch.zeros_like(usual, dtype=torch.float64), torch.zeros_like(left)
    for some, its_roots, its_targets in zip(*(each.split(_AT_ONCE) for each in (points, roots, targets)), strict=True):
        deviations = gaussian(centres, some).sub_(usual[:, None]).mul_(its_roots.T)
        for first in range(0, len(centres), _BAND):  # Cholesky's method reads only the lower half
            end = first + _BAND
            scatter[first:end, :end] += product(deviations[first:end], deviations[:end].T)
        moments += product(deviations, its_roots * its_targets)
        sums += deviations @ its_roots[:, 0]
    shared = torch.outer(usual.double(), sums + weights.sum() / 2 * usual.double())
    left += scatter + shared + shared.T
    left.diagonal().add_(_ROUNDING * scatter.diagonal().mean() + _TINY * len(points))
    return KernelFit(centres, torch.cholesky_solve(moments, torch.linalg.cholesky(left)), moments)


def _centres(points: Tensor, labels: Tensor) -> Tensor:
    """Take one step of k-means within each class. Such means do as well as several times as many rows."""
    shuffled = torch.randperm(len(labels)).to(labels.device)
    sizes, centres = labels.bincount(), []
    for own in points[shuffled[labels[shuffled].argsort(stable=True)]].split(sizes[sizes > 0].tolist()):
        seeds = own[: max(1, round(_CENTRES * len(own) / len(points)))]
        nearest = torch.cdist(own, seeds).argmin(dim=1)
        counts = nearest.bincount(minlength=len(seeds))
        centres.append((torch.zeros_like(seeds).index_add(0, nearest, own) / counts[:, None])[counts > 0])
    return torch.cat(centres)
