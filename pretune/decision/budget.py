"""How a search's trials are shared out among its arms, and at which epochs ASHA judges them."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from statistics import fmean, median

from pretune.config.rows import RowSearch
from pretune.config.settings import Settings
from pretune.config.space import Choice, Space
from pretune.kinds import Value
from pretune.store.run import Role, Run

FAILURES_TO_GIVE_UP = 5
# The first epoch runs at the warm-up rate, and so says nothing about a configuration.
_EARLIEST = 2

Arm = Value | None
"""A value of the parameter that `equal_budget` names. Without that setting, `None` is the whole search's only arm.

Each search of a row is an arm too.
"""


def arm_of(trial: Run, settings: Settings) -> Arm:
    return trial.arm or trial.params.get(settings.equal_budget or "")


class Budget:
    """What each arm has had, and what it may still have."""

    def __init__(
        self, settings: Settings, space: Space, runs: Iterable[Run] = (), searches: Sequence[RowSearch] = ()
    ) -> None:
        self._settings, self._space, self._searches = settings, space, searches
        self.role: Role = "candidate" if searches else "trial"
        """That of the runs which it is spent on."""
        self._trials = defaultdict[Arm, dict[int, Run]](dict)
        self._elapsed = 0.0
        for run in runs:
            self.count(run)

    @cached_property
    def spaces(self) -> dict[Arm, Space]:
        """Each arm's own part of the space."""
        if self._searches:
            return {each.arm: Space.of_document(each.parameters, self._space.registry) for each in self._searches}
        name = self._settings.equal_budget or ""
        choice = self._space.searched.get(name)
        if not isinstance(choice, Choice):
            return {None: self._space}
        return {value: self._space.narrowed({name: value}) for value in choice.values}

    @property
    def quota(self) -> int:
        """An arm's trials, unless its budget is one of time."""
        return self._settings.trials if self._searches else math.ceil(self._settings.trials / len(self.spaces))

    def count(self, run: Run) -> None:
        """Take a run as it now stands."""
        self._elapsed = max(self._elapsed, run.elapsed)
        if run.role == self.role:
            self._trials[arm_of(run, self._settings)][run.number] = run

    def trials_of(self, arm: Arm) -> list[Run]:
        return [*self._trials[arm].values()]

    def spent(self, arm: Arm) -> float:
        """In the budget's unit. A trial that is running counts for no less than the ended ones' mean."""
        trials = self.trials_of(arm)
        if not self._settings.equal_time:
            return len(trials)
        usual = self._usual_seconds(arm)
        return sum(max(trial.seconds, usual if trial.state == "running" else 0) for trial in trials)

    def left(self, arm: Arm) -> int:
        """Return how many more trials an arm may start. For a budget of time, that is an estimate."""
        trials, seconds = self.trials_of(arm), self._settings.equal_time
        if not self._settings.is_timed:
            return max(0, self.quota - len(trials))
        if len(trials) >= FAILURES_TO_GIVE_UP and all(trial.state == "failed" for trial in trials):
            return 0  # failing takes so little time that it would never end
        if not seconds:
            return self._left_in_time(trials)
        if not (usual := self._usual_seconds(arm)):  # until one is timed, nobody knows whether a second fits
            return int(self.spent(arm) < seconds and all(trial.state != "running" for trial in trials))
        return max(0, math.ceil((seconds - self.spent(arm)) / usual))

    def _left_in_time(self, trials: list[Run]) -> int:
        """One trial runs however late it is. Until one with epochs is timed, more may start while any time is left."""
        ahead = (self._settings.time or 0) - self._elapsed
        timed = [trial.seconds for trial in trials if trial.state in ("complete", "pruned") and trial.epochs]
        if not any(trial.state != "failed" for trial in trials):
            return 1 if ahead <= 0 else self.quota
        if not any(timed):
            return max(1, self.quota - len(trials)) if ahead > 0 else 0
        return max(0, math.floor(ahead / median(filter(None, timed))))

    def planned(self) -> int:
        """Return how many trials a sampler will have run in the end, with those of earlier versions of the space."""
        planned = sum(len(trials) for arm, trials in self._trials.items() if arm not in self.spaces)
        if self._settings.time:  # which has one arm, and is also read without the plugins that could count its space
            return planned + len(self._trials[None]) + self.left(None)
        for arm, space in self.spaces.items():
            wanted = len(self._trials[arm]) + self.left(arm) if self._settings.equal_budget else self.quota
            planned += min(wanted, space.count(wanted) + max(self._outside(arm), len(self._settings.portfolio or [])))
        return planned

    def _outside(self, arm: Arm) -> int:
        """Count the trials that take up none of the space's configurations. Several may now stand for the same one."""
        space, trials = self.spaces[arm], self.trials_of(arm)
        taken = {space.identity(trial.params) for trial in trials if space.contains(trial.params)}
        return len(trials) - len(taken)

    def _usual_seconds(self, arm: Arm) -> float:
        """A failed trial says nothing of it, and neither does one that was not timed."""
        timed = [trial.seconds for trial in self.trials_of(arm) if trial.state in ("complete", "pruned")]
        return fmean([*filter(None, timed)] or [0])


def rung_epochs(run: Run, settings: Settings) -> list[int]:
    """Return the epoch of each rung. Rungs are shares of a trial's own schedule, so long and short trials compare.

    Short schedules put several on one epoch, which counts as the lowest of them.
    """
    epochs, found = run.length, list[int]()
    while settings.asha and run.role == ("candidate" if settings.rows else "trial"):
        exact = epochs * settings.first_rung * settings.reduction ** len(found)
        epoch = max(_EARLIEST, math.ceil(round(exact, 9)))
        if epoch >= epochs:
            break
        found.append(epoch)
    return found


def rung_objectives(run: Run, settings: Settings) -> dict[int, float]:
    """Return the objective at each rung that a run has reached, by the rung's number."""
    epochs = rung_epochs(run, settings)
    return {
        epochs.index(point.epoch): point.objective
        for point in run.curve
        if point.epoch in epochs and point.objective is not None
    }
