"""The one ASHA rule (Li et al., 2020), with a memory of earlier runs. `runs.rungs` says where the rungs lie."""

from collections import defaultdict

import numpy as np

from pretune.config.settings import Settings
from pretune.decision.budget import rung_objectives
from pretune.store.run import Run


class Asha:
    """A trial passes a rung if it would be among the best 1 / `reduction` of those that reached it earlier."""

    def __init__(self, settings: Settings, earlier: list[Run]) -> None:
        """The curves of runs that were interrupted must end at their checkpoints."""
        self._percentile = 100 * (1 - 1 / settings.reduction)
        self._objectives = defaultdict[int, dict[int, float]](dict)
        """By rung, and then by trial."""
        self._decisions: dict[tuple[int, int], bool] = {}
        for run in earlier:
            if run.state == "failed":
                continue
            for rung, objective in rung_objectives(run, settings).items():
                self.passes(run.number, rung, objective)

    def passes(self, trial: int, rung: int, objective: float) -> bool:
        """A trial that comes to a rung again, after its worker died, gets the same answer."""
        if (trial, rung) not in self._decisions:
            earlier = [*self._objectives[rung].values()]
            self._decisions[trial, rung] = not earlier or bool(objective >= np.percentile(earlier, self._percentile))
            self._objectives[rung][trial] = objective
        return self._decisions[trial, rung]

    def forget(self, trial: int) -> None:
        """A trial that has failed cannot win, so no other needs to beat it."""
        for objectives in self._objectives.values():
            objectives.pop(trial, None)
