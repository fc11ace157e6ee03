"""A Ray worker, which trains one trial after another and keeps its text tower and features between them."""

import math
from dataclasses import dataclass
from typing import Any

import ray
import torch
from ray import tune

from pretune.backbone.compute import CPU, best_compute
from pretune.backbone.text_tower import TextTower
from pretune.prompts.plugins import Plugin, activate
from pretune.training.history import DivergedError, Outcome, Point
from pretune.training.task import Task
from pretune.training.trainer import Trainer


@dataclass(frozen=True)
class Report:
    """An epoch's news. At a rung, where ASHA may stop the trial, it holds all that a last report would.

    Where each test image would pass through a tower, that is too dear. ASHA then calls `conclude` instead of stopping.
    """

    point: Point | None = None
    outcome: Outcome | None = None
    prompt: bytes | None = None
    error: str | None = None


class Worker(tune.Trainable):
    """Its `config` holds a trial's `params`, `seed` and `rungs`. A step is an epoch."""

    def setup(  # type: ignore[override]
        self, config: dict[str, Any], task: Task, tower: TextTower, plugins: list[Plugin], threads: int
    ) -> None:
        activate(plugins)
        torch.set_num_threads(threads)
        self._task, self._tower = task, tower.to(best_compute() if ray.get_gpu_ids() else CPU)
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._trainer: Trainer | None = None
        self._concluding = False
        return True

    def conclude(self) -> None:
        """Make the next step the last, and train no more in it."""
        self._concluding = True

    def step(self) -> dict[str, Any]:
        if self._trainer is None:
            self._trainer = Trainer(self.config["params"], self._task, self._tower, self.config["seed"])
        trainer = self._trainer
        try:
            report = self._report(trainer, self.config["rungs"])
        except DivergedError as error:
            # Any other error may have left the process unsound, so it goes to Ray, which starts a new worker.
            report = Report(error=str(error))
        objective = report.point.objective if report.point else None
        return {
            "epoch": trainer.epoch,
            "objective": math.nan if objective is None else objective,
            "done": trainer.finished or report.point is None,
            "unscored": report.outcome is None,
            "report": report,
        }

    def _report(self, trainer: Trainer, rungs: list[int]) -> Report:
        if not self._concluding:
            self._point = trainer.advance(validate_at=rungs)
            if not (trainer.finished or (trainer.epoch in rungs and not trainer.scorers()[0].works_on_each_image)):
                return Report(self._point)
        new_point = None if self._concluding else self._point
        return Report(new_point, trainer.outcome(self._point), trainer.prompt().to_bytes())
