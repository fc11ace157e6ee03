"""Getting a search's runs to MLflow, which may be down for some of the search or all of it."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from itertools import islice

from pretune.decision.search import Search
from pretune.errors import cause_of
from pretune.interrupts import deferred_interrupts
from pretune.observer import Observer
from pretune.store.run import Run, ranked
from pretune.tracking.store import OutageError, Store, connect, shown_uri, usable, without_password
from pretune.tracking.tracker import SearchTracker

# Workers wait while the driver talks to MLflow. So it catches up in small steps, a dead server gets a tenth of its
# time, and the curves of all the runs that are training get a fiftieth.
PAUSE_SECONDS = 10.0
CURVE_SECONDS = 1.0
_PAUSE_FACTOR = 10
_CURVE_FACTOR = 50
_RUNS_AT_A_TIME = 5

_Place = tuple[str, int]


class BufferedTracker:
    """Passes a search's news on as fast as MLflow takes it, so that an outage does not end the search."""

    def __init__(self, uri: str, observer: Observer) -> None:
        self._uri, self._observer, self.uri = uri, observer, shown_uri(uri)
        self.store: Store | None = None
        self._tracker: SearchTracker | None = None
        self._search: Search | None = None
        self._runs: dict[_Place, Run] = {}
        self._backlog: dict[_Place, Run] = {}
        """The ended runs that MLflow lacks."""
        self._curve_due: dict[_Place, float] = {}
        """When each run that is training may next be sent."""
        self._failing, self._next_try = False, 0.0

    @property
    def run_id(self) -> str | None:
        return self._tracker.run_id if self._tracker else None

    def run_id_of(self, run: Run, dataset: str | None = None) -> str | None:
        return self._tracker.run_id_of(run, dataset) if self._tracker else None

    def connect(self) -> None:
        """Refuse a store that waiting will not mend."""
        with self._attempt(OutageError):
            self.store = connect(self._uri)

    @contextmanager
    def following(self, latest: Callable[[], Search]) -> Iterator[Callable[[], None]]:
        """Give what opens MLflow, which takes seconds. It opens at the end at the latest, and is always closed."""

        @cache
        def open_once() -> None:
            self._observer.stage("Opening MLflow")
            self.open(latest())

        status = "FAILED"
        try:
            yield open_once
            open_once()
            status = "FINISHED" if ranked(latest().runs) else status
        except KeyboardInterrupt:
            status = "KILLED"
            raise
        finally:
            if self._search:
                self.close(latest(), status)

    def open(self, search: Search) -> None:
        self._take(search)
        if not self._failing:
            with deferred_interrupts(), self._attempt(OutageError):
                self.store = self.store or connect(self._uri)
                with usable(self.uri):
                    self._reopen()

    def update(self, run: Run) -> None:
        """A run has started, trained another epoch, or ended. Until `open`, which reads all the records, do nothing."""
        if self._search is None:
            return
        place = _place(run)
        self._runs[place] = run
        if run.state != "running":
            self._backlog[place] = run
            self._curve_due.pop(place, None)
        if time.monotonic() < max(self._next_try, self._curve_due.get(place, 0)):
            return
        with self._attempt(Exception):  # the records are safe, so nothing that MLflow raises should end the search
            tracker = self._working_tracker()
            self._send(tracker, run)
            self._catch_up(tracker, _RUNS_AT_A_TIME)

    def close(self, search: Search, status: str) -> None:
        """After an interrupt, only a few ended runs are sent, since whoever sent it is waiting."""
        self._take(search)
        with self._attempt(Exception):
            tracker = self._working_tracker()
            self._catch_up(tracker, _RUNS_AT_A_TIME if status == "KILLED" else None)
            with deferred_interrupts():
                tracker.close(search, status)
        if self._failing or self._lacking():
            self._observer.note(
                f"MLflow at {self.uri} lacks some results. They are in the folder, and the same command sends them."
            )

    def _take(self, search: Search) -> None:
        self._search = search
        self._runs = {_place(run): run for run in search.runs}
        self._backlog = self._lacking()

    def _lacking(self) -> dict[_Place, Run]:
        tracker = self._tracker
        ended = {place: run for place, run in self._runs.items() if run.state != "running"}
        return {place: run for place, run in ended.items() if not (tracker and tracker.holds(run))}

    def _send(self, tracker: SearchTracker, run: Run) -> None:
        place, start = _place(run), time.monotonic()
        with deferred_interrupts():
            tracker.log(run)
            self._backlog.pop(place, None)
        if run.state == "running":
            now, runs = time.monotonic(), len(self._curve_due.keys() | {place})
            self._curve_due[place] = now + max(CURVE_SECONDS, _CURVE_FACTOR * runs * (now - start))

    def _catch_up(self, tracker: SearchTracker, limit: int | None) -> None:
        for run in [*islice(self._backlog.values(), limit)]:
            self._send(tracker, run)

    def _working_tracker(self) -> SearchTracker:
        """A call that failed may still have reached the server, so after one, what it holds is read again."""
        if self._tracker and not self._failing:
            return self._tracker
        with deferred_interrupts():
            return self._reopen()

    def _reopen(self) -> SearchTracker:
        assert self._search
        self.store = self.store or connect(self._uri)
        self._tracker = SearchTracker(self.store, replace(self._search, runs=[*self._runs.values()]))
        self._tracker.parent.begin()
        self._backlog = self._lacking()
        return self._tracker

    @contextmanager
    def _attempt(self, forgiven: type[Exception]) -> Iterator[None]:
        start = time.monotonic()
        try:
            yield
        except forgiven as error:
            self._next_try = time.monotonic() + max(PAUSE_SECONDS, _PAUSE_FACTOR * (time.monotonic() - start))
            if not self._failing:
                cause = cause_of(error.__cause__ or error if isinstance(error, OutageError) else error)
                self._observer.note(
                    f"MLflow at {self.uri} failed ({without_password(cause)[:300]}). "
                    "The search goes on, and sends its results once MLflow answers."
                )
            self._failing = True
        else:
            self._failing = False


def _place(run: Run) -> _Place:
    return run.role, run.number
