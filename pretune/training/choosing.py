"""Some values need no training, so each run chooses them for itself, and they cost no trials.

`head_strength`, `tip_sharpness`, `blend_trained`, `blend_unseen` and `unlabelled_weight` are `auto` by default. A run
then tries a short list of values at every validation, and keeps those with the best balanced accuracy. The
log-likelihood breaks ties. The values appear as `chosen` in JSON and in MLflow, and as plain numbers in the prompt file
and in an exported configuration.

All but `blend_unseen` are chosen on the base classes' validation images, or under cross-validation on the held-out
folds. `blend_unseen` depends on `select_on`:

- With `val`, it is chosen on the new classes' validation images.
- With `base_folds`, it is the mean of the folds' choices.
- With `base`, `base_drift` or `none`, and in `pretune train`, it is 0.5.

A run's validation score comes from the images that it chose on, and so is a little flattered. No test image has a say.
"""

from collections.abc import Callable, Sequence
from itertools import product

import torch
from torch import Tensor
from torch.nn import functional

from pretune.model.scorer import final_logits
from pretune.parts.core.arguments import Scored
from pretune.parts.core.part import Part, Parts


def choose(parts: Parts, batches: Sequence[Scored], labels: Tensor, classes: range, *, unseen: bool) -> None:
    """Set the parameters that are `auto` for one half's `classes`, on those classes' images and names alone."""
    is_inside = (labels >= classes.start) & (labels < classes.stop)
    if not (any(_free(part, unseen) for part in parts) and is_inside.any()):
        return
    masks = is_inside.split([len(batch.logits) for batch in batches])
    half = [batch.cut(mask, slice(classes.start, classes.stop)) for batch, mask in zip(batches, masks, strict=True)]
    truth = labels[is_inside] - classes.start
    choose_among(parts, lambda: torch.cat([final_logits(parts, batch) for batch in half]), truth, unseen=unseen)


def choose_among(parts: Parts, logits: Callable[[], Tensor], truth: Tensor, *, unseen: bool) -> None:
    """A part's own parameters are tried in every combination. Several parts take turns, twice."""
    free = {part: names for part in parts if (names := _free(part, unseen))}

    def merit(part: Part, values: dict[str, float]) -> tuple[float, float]:
        part.chosen |= values
        return _merit(logits(), truth)

    trials = {part: _combinations(part, names) for part, names in free.items()}
    for part in free:  # so that no earlier validation has a say
        part.chosen |= trials[part][0]
    # The last part goes first, since it has the last word on the logits.
    for part in [*reversed(free)] * (2 if len(free) > 1 else 1):
        merits = [merit(part, values) for values in trials[part]]
        part.chosen |= trials[part][merits.index(max(merits))]


def _free(part: Part, unseen: bool) -> list[str]:
    return [name for name in part.chosen if part.parameters[name].for_unseen == unseen]


def _combinations(part: Part, names: list[str]) -> list[dict[str, float]]:
    every = product(*(part.parameters[name].tries for name in names))
    return [dict(zip(names, values, strict=True)) for values in every]


def _merit(logits: Tensor, labels: Tensor) -> tuple[float, float]:
    """Return the balanced accuracy, and to break its many ties the log-likelihood. Rounding errors decide nothing."""
    shares = 1 / labels.bincount()[labels].double()
    is_right = logits.argmax(dim=1) == labels
    losses = functional.cross_entropy(logits, labels, reduction="none")
    return round(shares[is_right].sum().item(), 9), round(-(shares * losses).sum().item(), 4)
