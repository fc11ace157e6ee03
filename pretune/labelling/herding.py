"""Uncertainty herding (Bae, Oliveira and Sutherland, 2025): label what stands for the most images that are in doubt.

An image is covered as far as it resembles a labelled one. Each choice is the image that adds the most coverage, with
every image weighed by the model's doubt about it. Three things depart from the paper. The kernel's width is fixed. The
images of a class that seems small weigh more. And a class without any label is sought first, by its name, since the
model can be sure and wrong about all its images.
"""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor
from torch.nn import functional

from pretune.features.kernel import gaussian

# So that an image of which the model is certain still counts for something.
_LEAST_DOUBT = 0.02


def weights_of(probabilities: Tensor) -> Tensor:
    best, second = probabilities.topk(2, dim=1).values.T
    doubt = (1 - best + second).clamp(min=_LEAST_DOUBT)
    sizes = probabilities.sum(dim=0)
    weights: Tensor = doubt * (probabilities @ (1 / (1 + sizes)))
    return weights


def suits(logits: Tensor) -> Tensor:
    """Return how well each name suits each image, as [classes, images], less what it has in common with them all."""
    return (logits - logits.mean(dim=0)).softmax(dim=1).T


def herded(
    features: Tensor, weights: Tensor, labelled: Tensor, groups: Tensor, is_open: Tensor, sought: Iterable[Tensor] = ()
) -> Iterator[int]:
    """Yield the places of images that are open, the most useful first, and of each group only one.

    The first are each chosen under other weights, which `sought` has.
    """
    origin = features.mean(dim=0)
    points, known = (functional.normalize(each - origin, dim=1) for each in (features, labelled))
    likeness = gaussian(points, points)
    covered = gaussian(points, known).amax(dim=1) if len(known) else torch.zeros(len(points))
    gains = (likeness - covered).clamp_(min=0) @ weights
    wanted = iter(sought)
    while is_open.any():
        suit = next(wanted, None)
        worth = gains if suit is None else (likeness - covered).clamp_(min=0) @ (suit * (1 - covered))
        best = int(worth.where(is_open, -torch.inf).argmax())
        yield best
        is_open = is_open & (groups != groups[best])
        # Only the images that this one covers better have any less to give.
        reached = (likeness[best] > covered).nonzero()[:, 0]
        before, after = covered[reached, None], likeness[best, reached, None]
        gains -= weights[reached] @ (likeness[reached].clamp_(before, after) - before)
        covered[reached] = after[:, 0]
