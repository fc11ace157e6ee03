"""A Ray worker: it trains one lease after another, gets large arrays from the driver's cache, and may die."""

import platform
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import filelock
import numpy as np
import ray
import torch
from numpy.typing import NDArray
from ray import tune
from ray.exceptions import OutOfMemoryError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from pretune.backbone.compute import gpu_fault
from pretune.cache import cache_folder
from pretune.errors import InputError, is_out_of_memory
from pretune.features.images import StoredArray, check_room, missing
from pretune.process import keep_freed_memory
from pretune.training.execution import LESS_MEMORY, RunFailure, Workload, Workloads, all_placed
from pretune.training.workers import WorkerInstructions, WorkerRuns

_BYTES_A_CALL = 32_000_000


@dataclass(frozen=True)
class DriverCache:
    """Where the arrays were computed."""

    node: str
    folder: Path

    @classmethod
    def here(cls) -> Self:
        return cls(ray.get_runtime_context().get_node_id(), cache_folder())

    def copy_for(self, workload: Workload) -> None:
        """Fetch what this machine lacks. Of its workers, one does so while the others wait."""
        if not (wanted := missing(workload.stored_arrays())):
            return
        cache_folder().mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(cache_folder() / "copying.lock"):
            wanted = missing(wanted)
            check_room(wanted)
            on_driver = NodeAffinitySchedulingStrategy(self.node, soft=False)
            read: Any = ray.remote(_read).options(num_cpus=0, scheduling_strategy=on_driver)
            size = max(1, _BYTES_A_CALL // max((array.bytes for array in wanted), default=1))
            for first in range(0, len(wanted), size):
                arrays = wanted[first : first + size]
                for array, content in zip(arrays, ray.get(read.remote(arrays, self.folder)), strict=True):
                    array.write(content)


def _read(arrays: Sequence[StoredArray], cache: Path) -> list[NDArray[Any]]:
    return [np.fromfile(array.path_in(cache), array.folder.dtype).reshape(array.shape) for array in arrays]


class NoCardError(InputError):
    """A worker that was told to use a GPU has none that works."""


def require_gpu() -> None:
    """Only one node has been probed, and the others may differ."""
    if fault := gpu_fault():
        raise NoCardError(
            f"A worker on {platform.node()} cannot use cuda: {fault}. Mend that node or take it out of the cluster, "
            "or use --device cpu."
        )


def failure_of(error: RayError | None) -> RunFailure:
    cause = error.cause if isinstance(error, RayTaskError) else error
    if isinstance(cause, NoCardError):
        return RunFailure(str(cause), may_pass=False, of_the_node=True)
    if isinstance(cause, OutOfMemoryError) or is_out_of_memory(cause):
        return RunFailure.of(MemoryError())
    if isinstance(error, RayTaskError):
        return RunFailure.of(error.cause)
    if getattr(error, "actor_init_failed", False):
        last_line = str(error).strip().splitlines()[-1].rstrip(".")
        text = f"A worker could not start: {last_line}. Every node needs pretune's dependencies."
        return RunFailure(text, may_pass=False, of_the_node=True)
    return RunFailure(f"Its worker process died, perhaps for want of memory. {LESS_MEMORY}", may_pass=True)


class Worker(tune.Trainable):
    """A `WorkerRuns` as Tune wants it. A step lasts until its runs have news."""

    def setup(  # type: ignore[override]
        self, config: dict[str, Any], workloads: Workloads, threads: int, cache: DriverCache, needs_gpu: bool
    ) -> None:
        """Nothing here may fail for want of memory, since a failed start stops the whole search."""
        torch.set_num_threads(threads)
        keep_freed_memory()
        # The first optimiser imports much of torch, and a run would take those seconds for work worth a checkpoint.
        torch.optim.SGD([torch.zeros(1)])
        self._given, self._driver_cache, self._instructions = workloads, cache, WorkerInstructions()
        self._is_new, self._needs_gpu = True, needs_gpu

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
        if self._needs_gpu:
            require_gpu()
        for workload in self._given.values():
            self._driver_cache.copy_for(workload)
        return WorkerRuns(all_placed(self._given, gpu=bool(ray.get_gpu_ids())))
