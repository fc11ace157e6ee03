"""A Ray worker, which trains one run after another and keeps its text tower and features between them."""

from typing import Any

import ray
import torch
from ray import tune

from pretune.allocator import keep_freed_memory
from pretune.cluster.copying import DriverCache
from pretune.training.execution import Workload
from pretune.training.runner import Runner


class Worker(tune.Trainable):
    """A `Runner` as Tune wants it. Its `config` holds the `run`, and a step is an epoch."""

    def setup(  # type: ignore[override]
        self, config: dict[str, Any], workload: Workload, threads: int, cache: DriverCache
    ) -> None:
        torch.set_num_threads(threads)
        keep_freed_memory()
        self._workload = workload.placed(gpu=bool(ray.get_gpu_ids()))
        self._driver_cache: DriverCache | None = cache
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._runner: Runner | None = None
        self._checkpoint: bytes | None = None
        self._pruned = False
        return True

    def resume(self, checkpoint: bytes) -> None:
        self._checkpoint = checkpoint

    def prune(self) -> None:
        """Make the next step the last, and train no more in it."""
        self._pruned = True

    def step(self) -> dict[str, Any]:
        if self._driver_cache:  # here, so that a failure is the run's and has its message
            self._driver_cache.copy_for(self._workload)
            self._driver_cache = None
        if self._runner is None:
            self._runner = Runner(self.config["run"], self._workload, self._checkpoint)
        report = self._runner.step(pruned=self._pruned)
        return {"report": report, "done": report.is_last}
