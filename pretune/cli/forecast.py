"""How many runs a running search will have, how long they will take on the clock, and which trial leads."""

import time

from pretune.decision.pace import seconds_left
from pretune.decision.plan import owed
from pretune.decision.search import Search
from pretune.store.run import Run

_SECONDS_BETWEEN_FORECASTS = 1


class Forecast:
    """Follows a search's runs. Workers wait while it thinks, so a mere epoch renews it only now and then."""

    def __init__(self, search: Search) -> None:
        self._search = search
        self._runs = {(run.role, run.number): run for run in search.runs}
        self._seconds_at_start = {key: run.seconds for key, run in self._runs.items()}
        self._origin: tuple[float, float] | None = None
        self.metric = search.val_metric
        self.seconds_left: float | None = None
        self._renew()

    def hear(self, run: Run) -> None:
        key = (run.role, run.number)
        starts_or_ends = key not in self._runs or run.state != "running"
        self._runs[key] = run
        # Zero-shot and a worker's start say nothing about the pace of training.
        has_trained = run.epochs and run.seconds > self._seconds_at_start.get(key, 0)
        if self._origin is None and has_trained:
            self._origin = (time.monotonic(), self._trained)
        if starts_or_ends or time.monotonic() - self._renewed > _SECONDS_BETWEEN_FORECASTS:
            self._renew()

    @property
    def _trained(self) -> float:
        return sum(run.seconds for run in self._runs.values())

    def _renew(self) -> None:
        search = self._search.with_runs([self._runs[key] for key in sorted(self._runs)])
        stages, ended = owed(search), sum(run.state != "running" for run in search.runs)
        self.total, self.best = ended + sum(stage.counts.total() for stage in stages), search.best
        self.seconds_left = self._on_the_clock(seconds_left(search, stages))
        self._renewed = time.monotonic()

    def _on_the_clock(self, training: float | None) -> float | None:
        """Convert training time, at the rate at which this start's workers have got through it."""
        if not (self._origin and training):
            return None
        since, trained_then = self._origin
        trained = self._trained - trained_then
        return training * (time.monotonic() - since) / trained if trained > 0 else None
