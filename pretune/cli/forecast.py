"""How many runs a running search will have, how long they will take on the clock, and which trial leads."""

import time

from pretune.runs.records import Record
from pretune.runs.stored import StoredSearch
from pretune.search.outlook import Outlook

_SECONDS_BETWEEN_FORECASTS = 1


class Forecast:
    """Follows a search's runs. Workers wait while it thinks, so a mere epoch renews it only now and then."""

    def __init__(self, search: StoredSearch) -> None:
        self._search = search
        self._records = {(run.role, run.number): run for run in search.records}
        self._seconds_at_start = {key: run.seconds for key, run in self._records.items()}
        self._origin: tuple[float, float] | None = None
        self.metric = search.val_metric
        self.seconds_left: float | None = None
        self._renew()

    def hear(self, record: Record) -> None:
        key = (record.role, record.number)
        starts_or_ends = key not in self._records or record.state != "running"
        self._records[key] = record
        # Zero-shot and a worker's start say nothing about the pace of training.
        has_trained = record.epochs and record.seconds > self._seconds_at_start.get(key, 0)
        if self._origin is None and has_trained:
            self._origin = (time.monotonic(), self._trained)
        if starts_or_ends or time.monotonic() - self._renewed > _SECONDS_BETWEEN_FORECASTS:
            self._renew()

    @property
    def _trained(self) -> float:
        return sum(run.seconds for run in self._records.values())

    def _renew(self) -> None:
        outlook = Outlook(self._search, [self._records[key] for key in sorted(self._records)])
        self.total, self.best = outlook.total, outlook.best
        self.seconds_left = self._on_the_clock(outlook.seconds_left)
        self._renewed = time.monotonic()

    def _on_the_clock(self, owed: float | None) -> float | None:
        """Convert training time, at the rate at which this start's workers have got through it."""
        if not (self._origin and owed):
            return None
        since, trained_then = self._origin
        trained = self._trained - trained_then
        return owed * (time.monotonic() - since) / trained if trained > 0 else None
