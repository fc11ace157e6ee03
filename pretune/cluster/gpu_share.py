"""A trial's share of a GPU, measured on one of the cluster's."""

import math

import ray
from ray.exceptions import RayError

from pretune.backbone.compute import best_compute
from pretune.backbone.text_tower import TextTower
from pretune.config.spec import Spec
from pretune.prompts.plugins import activate
from pretune.search.preparation import Tasks
from pretune.training.footprint import trials_a_gpu

_MOST_SECONDS = 600
_NOT_SIZES = {"lr", "epochs", "weight_decay", "dropout", "residual", "regularizer_weight", "template", "balance"}


def measured_gpu_share(spec: Spec, tasks: Tasks, tower: TextTower) -> float | None:
    """There is none if no whole GPU comes free, if the measurement fails, or if the GPU was only declared to Ray."""
    call = ray.remote(num_cpus=0, num_gpus=1, max_calls=1)(_measure).remote(spec, tasks, tower)
    try:
        trials = ray.get(call, timeout=_MOST_SECONDS)
    except RayError:
        ray.cancel(call, force=True)
        return None
    return math.floor(1000 / trials) / 1000 if trials else None


def _measure(spec: Spec, tasks: Tasks, tower: TextTower) -> int:
    activate(spec.plugins)
    settings, space = spec.settings, spec.space
    if (compute := best_compute(settings.precision, settings.cuda_graphs)).device != "cuda":
        return 0
    largest = max(tasks.values(), key=lambda each: sum(len(task.train.labels) for task in each.values()))
    corners = space.corners([name for name in space.searched if name not in _NOT_SIZES])
    return trials_a_gpu(corners, largest, tower.to(compute), settings.select_on == "base_folds")
