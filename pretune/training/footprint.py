"""How many trials fit on a GPU, by the memory that the largest was seen to take."""

from collections.abc import Iterable, Mapping
from contextlib import suppress

import torch

from pretune.backbone.text_tower import TextTower
from pretune.prompts.parameter import Params
from pretune.training.group import TrainerGroup
from pretune.training.history import DivergedError
from pretune.training.task import Task

_USABLE = 0.8
# Beyond this, trials only wait for each other's kernels.
_MOST = 16


def trials_a_gpu(configurations: Iterable[Params], tasks: Mapping[str, Task], tower: TextTower, folds: bool) -> int:
    """Train each configuration for an epoch. What else the card holds, CUDA's own context included, counts for each."""
    peak = 0
    for params in configurations:
        torch.cuda.empty_cache()
        with suppress(DivergedError):
            TrainerGroup(params, tasks, tower, 0, fold_seed=0 if folds else None).advance([1])
        free, total = torch.cuda.mem_get_info()
        peak = max(peak, total - free)
    return min(max(1, int(_USABLE * total / peak)), _MOST)
