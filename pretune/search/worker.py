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
    """An epoch's news. At a rung it holds all that a last report would, since ASHA may stop the trial there."""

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
        self._trainer: Trainer | None = None

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._trainer = None
        return True

    def step(self) -> dict[str, Any]:
        if self._trainer is None:
            self._trainer = Trainer(self.config["params"], self._task, self._tower, self.config["seed"])
        trainer, rungs = self._trainer, self.config["rungs"]
        try:
            report = Report(point := trainer.advance(validate_at=rungs))
            if trainer.finished or point.epoch in rungs:
                report = Report(point, trainer.outcome(point), trainer.prompt().to_bytes())
        except DivergedError as error:
            # Any other error may have left the process unsound, so it goes to Ray, which starts a new worker.
            return {"epoch": trainer.epoch, "objective": math.nan, "done": True, "report": Report(error=str(error))}
        objective = math.nan if point.objective is None else point.objective
        return {"epoch": point.epoch, "objective": objective, "done": trainer.finished, "report": report}
