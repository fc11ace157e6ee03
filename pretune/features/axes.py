"""The principal axes of some features."""

import torch
from torch import Tensor

from pretune.backbone.compute import product


def principal_axes(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return the rows' sums of squares along each axis, and the axes as columns. Few rows have only as many axes."""
    if len(rows) < rows.shape[1] / 2:
        axes, lengths, _ = torch.linalg.svd(rows.T.double(), full_matrices=False)
        return lengths.square(), axes
    squares, axes = torch.linalg.eigh(product(rows.T, rows).double())
    return squares.clamp(min=0), axes
