"""A Ray worker, which trains one trial after another and keeps its text tower and features between them."""

import math
import time
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import ray
import torch
from ray import tune

from pretune.allocator import keep_freed_memory
from pretune.backbone.compute import best_compute
from pretune.backbone.text_tower import TextTower
from pretune.config.settings import Settings
from pretune.data.draw import Draw
from pretune.prompts.plugins import Plugin, activate
from pretune.training.group import TrainerGroup
from pretune.training.history import DivergedError, Point, Product
from pretune.training.task import Task

# A checkpoint is sent at the end of an epoch, at most so often and at most at this rate.
CHECKPOINT_SECONDS = 2
_CHECKPOINT_BYTES_A_SECOND = 1_000_000


@dataclass(frozen=True)
class Report:
    """An epoch's news. At a rung, where ASHA may stop the trial, it holds all that a last report would.

    Where each test image would pass through a tower, that is too dear. ASHA then calls `conclude` instead of stopping.
    """

    point: Point | None = None
    products: dict[str, Product] = field(default_factory=dict)
    error: str | None = None
    checkpoint: bytes | None = None


class Worker(tune.Trainable):
    """Its `config` holds a run's `draw`, its `rungs`, and the arguments of its `TrainerGroup`. A step is an epoch."""

    def setup(  # type: ignore[override]
        self,
        config: dict[str, Any],
        tasks: dict[Draw, dict[str, Task]],
        tower: TextTower,
        plugins: list[Plugin],
        threads: int,
        settings: Settings,
    ) -> None:
        activate(plugins)
        torch.set_num_threads(threads)
        keep_freed_memory()
        compute = best_compute(settings.precision, settings.cuda_graphs, bool(ray.get_gpu_ids()))
        self._tasks, self._tower = tasks, tower.to(compute)
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._group: TrainerGroup | None = None
        self._checkpoint: bytes | None = None
        self._concluding = False
        return True

    def resume(self, checkpoint: bytes) -> None:
        self._checkpoint = checkpoint

    def conclude(self) -> None:
        """Make the next step the last, and train no more in it."""
        self._concluding = True

    def step(self) -> dict[str, Any]:
        if self._group is None:
            self._group = self._opened()
            self._schedule_checkpoint(self._group)
        group = self._group
        try:
            report = self._report(group, self.config["rungs"])
        except DivergedError as error:
            # Any other error may have left the process unsound, so it goes to Ray, which starts a new worker.
            report = Report(error=str(error))
        objective = report.point.objective if report.point else None
        return {
            "epoch": group.epoch,
            "objective": math.nan if objective is None else objective,
            "done": group.finished or report.point is None,
            "unscored": not report.products,
            "report": report,
        }

    def _opened(self) -> TrainerGroup:
        build = partial(
            TrainerGroup, tasks=self._tasks[Draw(*self.config["draw"])], tower=self._tower, **self.config["group"]
        )
        if self._checkpoint:
            with suppress(Exception):  # starting over gives the same result, whatever is wrong with the file
                (group := build()).restore(self._checkpoint)
                return group
        return build()

    def _checkpoint_if_due(self, group: TrainerGroup) -> bytes | None:
        if time.monotonic() < self._due:
            return None
        self._schedule_checkpoint(group)
        return group.checkpoint()

    def _schedule_checkpoint(self, group: TrainerGroup) -> None:
        self._due = time.monotonic() + max(CHECKPOINT_SECONDS, group.checkpoint_bytes / _CHECKPOINT_BYTES_A_SECOND)

    def _report(self, group: TrainerGroup, rungs: list[int]) -> Report:
        if not self._concluding:
            self._point = group.advance(validate_at=rungs)
            if not (group.finished or (group.epoch in rungs and not group.works_on_each_image)):
                # Never at a rung, or a trial that ASHA had stopped there could go on.
                return Report(self._point, checkpoint=None if group.epoch in rungs else self._checkpoint_if_due(group))
        new_point = None if self._concluding else self._point
        return Report(new_point, group.products())
