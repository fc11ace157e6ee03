"""Ray's ASHA, on rungs that are shares of each trial's schedule, and with a memory of earlier runs."""

import math
from types import SimpleNamespace
from typing import Any

from ray.tune.schedulers import ASHAScheduler

from pretune.search.records import Record
from pretune.search.rungs import rung_objectives
from pretune.search.settings import Settings


class Asha(ASHAScheduler):
    """Ray puts rung k at time `reduction ** k`, so that is the time given to a report from a trial's rung k."""

    def __init__(self, settings: Settings, finished: list[Record]) -> None:
        self._reduction = settings.reduction
        rungs = math.ceil(math.log(1 / settings.first_rung, settings.reduction))
        never = math.ceil(settings.reduction ** (rungs + 1))
        super().__init__("time", "objective", "max", never, grace_period=1, reduction_factor=settings.reduction)
        for record in finished:
            earlier: Any = SimpleNamespace(trial_id=f"{record.role} {record.number}")
            self.on_trial_add(earlier, earlier)
            for rung, objective in rung_objectives(record, settings).items():
                self._judge(earlier, rung, objective)

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        epochs = trial.config["rungs"]
        if result["epoch"] not in epochs or result.get("done"):
            return self.CONTINUE
        decision = self._judge(trial, epochs.index(result["epoch"]), result["objective"])
        if decision == self.STOP and result.get("unscored"):
            # An actor takes calls in order, so the step that Tune asks for next only scores the trial and ends it.
            trial.temporary_state.ray_actor.conclude.remote()
            return self.CONTINUE
        return decision

    def choose_trial_to_run(self, tune_controller: Any) -> Any:
        """Give a free worker the newest trial, which has none yet.

        Ray would give it the oldest, and discard the worker that is starting for that one. When trials are shorter
        than a worker's start, no second worker would ever get to run.
        """
        return next((trial for trial in reversed(tune_controller.get_trials()) if trial.status == trial.PENDING), None)

    def _judge(self, trial: Any, rung: int, objective: float) -> str:
        return super().on_trial_result(trial, trial, {"time": self._reduction**rung, "objective": objective})
