"""How many trials fit on a GPU, by the memory that the largest was seen to take."""

from collections.abc import Iterable
from contextlib import suppress

import torch

from pretune.parts.core.parameter import Params
from pretune.training.execution import Workload
from pretune.training.group import TrainerGroup
from pretune.training.history import DivergedError

_USABLE = 0.8
# Beyond this, trials only wait for each other's kernels.
_MOST = 16


def trials_a_gpu(configurations: Iterable[Params], workload: Workload, folds: bool) -> int:
    """Train each configuration for an epoch. What else the card holds, CUDA's own context included, counts for each."""
    tasks = max(workload.tasks.values(), key=lambda each: sum(len(task.train.labels) for task in each.values()))
    peak = 0
    for params in configurations:
        torch.cuda.empty_cache()
        with suppress(DivergedError):
            TrainerGroup(params, tasks, workload.tower, 0, workload.registry, fold_seed=0 if folds else None).advance(
                [1]
            )
        free, total = torch.cuda.mem_get_info()
        peak = max(peak, total - free)
    return min(max(1, int(_USABLE * total / peak)), _MOST)
