"""A Ray worker, which trains one lease after another and keeps its text tower and features between them."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import ray
import torch
from ray import tune

from pretune.allocator import keep_freed_memory
from pretune.backbone.devices import gpu_fault
from pretune.cluster.copying import DriverCache
from pretune.training.crew import WorkerRuns
from pretune.training.dispatch import WorkerInstructions
from pretune.training.execution import Workloads, all_placed


class Worker(tune.Trainable):
    """A `WorkerRuns` as Tune wants it. A step lasts until its runs have news."""

    def setup(  # type: ignore[override]
        self, config: dict[str, Any], workloads: Workloads, threads: int, cache: DriverCache
    ) -> None:
        """Nothing here may fail for want of memory, since a failed start stops the whole search."""
        torch.set_num_threads(threads)
        keep_freed_memory()
        # The first optimiser imports much of torch, and a run would take those seconds for work worth a checkpoint.
        torch.optim.SGD([torch.zeros(1)])
        self._given, self._driver_cache, self._instructions = workloads, cache, WorkerInstructions()
        self._is_new = True

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        return True

    def order(self, instructions: WorkerInstructions) -> None:
        """An actor takes calls in turn, so these reach the step that Tune asks for next."""
        self._instructions = instructions

    def step(self) -> dict[str, Any]:
        instructions, self._instructions = self._instructions, WorkerInstructions()
        news = self._runs.step(instructions)
        if self._is_new and ray.get_gpu_ids() and (fault := gpu_fault()):  # on a node unlike the one that was probed
            key, report = news[0]
            news[0] = key, replace(report, note=f"Its worker computes on the CPU: {fault}.")
        self._is_new = False
        return {"news": news, "done": not len(self._runs)}

    @cached_property
    def _runs(self) -> WorkerRuns:
        for workload in self._given.values():
            self._driver_cache.copy_for(workload)
        return WorkerRuns(all_placed(self._given, gpu=bool(ray.get_gpu_ids())))
