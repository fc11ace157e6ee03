"""Ray's ASHA, on rungs that are shares of each trial's schedule, and with a memory of earlier runs."""

import math
from types import SimpleNamespace
from typing import Any

from ray.tune.schedulers import ASHAScheduler

from pretune.config.settings import Settings
from pretune.runs.records import Record
from pretune.runs.rungs import rung_objectives


class Asha(ASHAScheduler):
    """Ray puts rung k at time `reduction ** k`, so that is the time given to a report from a trial's rung k.

    Trials are known by the `number` in their config. To Tune, one that goes on after its worker died is a new one.
    """

    def __init__(self, settings: Settings, earlier: list[Record]) -> None:
        """The curves of runs that were interrupted must end at their checkpoints."""
        self._reduction = settings.reduction
        self._decisions: dict[tuple[int, int], str] = {}
        rungs = math.ceil(math.log(1 / settings.first_rung, settings.reduction))
        never = math.ceil(settings.reduction ** (rungs + 1))
        super().__init__("time", "objective", "max", never, grace_period=1, reduction_factor=settings.reduction)
        for record in earlier:
            for rung, objective in rung_objectives(record, settings).items():
                self._judge(record.number, rung, objective)

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        epochs = trial.config["rungs"]
        if result["epoch"] not in epochs or result.get("done"):
            return self.CONTINUE
        decision = self._judge(trial.config["number"], epochs.index(result["epoch"]), result["objective"])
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

    def _judge(self, number: int, rung: int, objective: float) -> str:
        if (number, rung) not in self._decisions:
            trial: Any = SimpleNamespace(trial_id=number)
            self.on_trial_add(trial, trial)
            report = {"time": self._reduction**rung, "objective": objective}
            self._decisions[number, rung] = super().on_trial_result(trial, trial, report)
        return self._decisions[number, rung]
