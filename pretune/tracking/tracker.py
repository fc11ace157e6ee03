"""A search's runs in MLflow, which may be down for some of the search or all of it. Only the driver talks to it.

Ray's own callback makes a call for each metric, knows no parent run, and logs a resumed trial twice.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

from pretune.decision.search import Search
from pretune.decision.wording import outcome
from pretune.errors import cause_of
from pretune.observer import Observer
from pretune.process import deferred_interrupts
from pretune.store.run import Role, Run, ranked
from pretune.tracking.contents import ROW_TAG, SUPERSEDED_TAG, Child, child_params, contents_of, search_tags
from pretune.tracking.parent import Parent
from pretune.tracking.runs import PARENT_TAG, abandon, find_runs
from pretune.tracking.store import OutageError, Store, connect, shown_uri, usable, without_password

if TYPE_CHECKING:
    from mlflow.entities import Run as MlflowRun


# Workers wait while the driver talks to MLflow. So it catches up in small steps, a dead server gets a tenth of its
# time, and the curves of all the runs that are training get a twentieth.
PAUSE_SECONDS = 10.0
CURVE_SECONDS = 1.0
_PAUSE_FACTOR = 10
_CURVE_FACTOR = 20
_RUNS_AT_A_TIME = 5


class _Key(NamedTuple):
    """What tells one child from another. A number is used again when the user deletes a run's folder."""

    role: str
    number: int
    started: int
    dataset: str | None


class SearchTracker:
    """A search's parent run and its children. What MLflow already holds is found there, and not logged again."""

    def __init__(self, store: Store, search: Search) -> None:
        self.store, self._search = store, search
        self.parent = Parent(store, search)
        self.run_id = self.parent.run_id
        self._children: dict[_Key, Child] = {}
        self._last_news = 0.0
        self._find_children()
        self._abandon_replaced(search.runs)
        self._mark_superseded(search)

    def run_id_of(self, run: Run, dataset: str | None = None) -> str | None:
        child = self._children.get(_key(run, dataset))
        return child.run_id if child else None

    def holds(self, run: Run) -> bool:
        """Tell whether MLflow has all of an ended run, with every parameter that is searched by now."""
        params, tags = child_params(self._search, run), search_tags(self._search, run)
        children = (self._children.get(key) for key in _keys(run))
        return all(child and child.is_whole and not child.lacks(params, tags) for child in children)

    def log(self, run: Run) -> None:
        """Send what MLflow lacks of a run, running or ended, and of its part on each of several data sets."""
        if run.state == "running":
            self._last_news = time.time()
        for dataset in (None, *run.datasets):
            self._log_child(run, dataset)

    def close(self, search: Search, status: str) -> None:
        """Leave no run running, and mark the winner. Ended runs that MLflow never heard of are for `log` to send."""
        winner = search.winner
        if status != "KILLED":
            self.store.file_faults.clear()
        for run in search.runs:
            self._send_lacking_files(search, run)
            children = [self._children[key] for key in _keys(run) if key in self._children]
            if run.state == "running":
                self._log_child(run, None, is_interrupted=True)
            elif run is winner or not all(child.is_whole for child in children):
                self.log(run)
        self._abandon_twins()
        self._mark_superseded(search)
        winner_id = self.run_id_of(winner) if winner else None
        for child in self._children.values():
            child.mark([*outcome(search)] if child.run_id == winner_id else [])
        self.parent.end(search, status, winner_id, self._last_news)

    @property
    def runs_lacking_files(self) -> int:
        return sum(child.lacks_files for child in self._children.values())

    def _send_lacking_files(self, search: Search, run: Run) -> None:
        for key in _keys(run):
            if (child := self._children.get(key)) and child.lacks_files and not self.store.file_faults:
                child.send_prompt(search.folder.prompt_path(run, key.dataset))

    def _log_child(self, run: Run, dataset: str | None, *, is_interrupted: bool = False) -> None:
        key = _key(run, dataset)
        child = self._children.get(key)
        if child and child.is_whole:
            params, tags = child_params(self._search, run), search_tags(self._search, run)
            if child.lacks(params, tags):
                child.supplement(params, tags)
            return
        contents = contents_of(self._search, self.run_id, run, dataset, is_interrupted=is_interrupted)
        if child is None or child.contradicts(contents):
            if child:
                abandon(self.store, child.run_id)
            self._abandon_replaced([run])
            child = self._children[key] = Child.create(self.store, contents)
        if is_interrupted:
            child.interrupt(contents, max(self._last_news, run.started + run.seconds))
        else:
            child.advance(contents)

    def _find_children(self) -> None:
        """An unfinished run goes if it has a twin, or no record, as when only the storage outlived the driver."""
        recorded = {key for record in self._search.runs for key in _keys(record)}
        found = [(_key_of(run), Child.found(self.store, run)) for run in self._stored_children(deleted_too=True)]
        for key, child in sorted(
            found, key=lambda pair: (pair[1].is_deleted, not pair[1].is_whole, not pair[1].params)
        ):
            if key not in self._children and (child.is_whole or key in recorded):
                self._children[key] = child
            elif not child.is_whole:
                abandon(self.store, child.run_id)

    def _abandon_replaced(self, runs: list[Run]) -> None:
        """A run whose folder was deleted goes, with its parts, once another has its number."""
        current = (_key(run, None) for run in runs)
        starts = {(key.role, key.number): key.started for key in current}
        replaced = [key for key in self._children if starts.get((key.role, key.number), key.started) != key.started]
        for key in replaced:
            child = self._children.pop(key)
            if not child.is_deleted:
                abandon(self.store, child.run_id)

    def _mark_superseded(self, search: Search) -> None:
        """They stay in MLflow, as they do in the folder. A row may also have got another name."""
        for runs, mark in ((search.runs, "false"), (search.outdated, "true")):
            for run in runs:
                for child in filter(None, map(self._children.get, _keys(run))):
                    child.retag({SUPERSEDED_TAG: mark} | ({ROW_TAG: run.row} if run.row else {}))

    def _abandon_twins(self) -> None:
        """A request that timed out and was sent again may have made a run twice."""
        for run in self._stored_children("attributes.status = 'RUNNING'"):
            ours = self._children.get(_key_of(run))
            if ours and ours.run_id != run.info.run_id:
                abandon(self.store, run.info.run_id)

    def _stored_children(self, *conditions: str, deleted_too: bool = False) -> list["MlflowRun"]:
        query = " AND ".join([f"tags.`{PARENT_TAG}` = '{self.run_id}'", "tags.`pretune.number` != ''", *conditions])
        return [*find_runs(self.store, query, deleted_too=deleted_too)]


def _key(run: Run, dataset: str | None) -> _Key:
    return _Key(run.role, run.number, int(run.started * 1000), dataset)


def _keys(run: Run) -> list[_Key]:
    return [_key(run, dataset) for dataset in (None, *run.datasets)]


def _key_of(run: "MlflowRun") -> _Key:
    tags = run.data.tags
    role = tags.get("pretune.part_of", tags["pretune.role"])
    return _Key(role, int(tags["pretune.number"]), run.info.start_time, tags.get("pretune.dataset"))


class BufferedTracker:
    """Passes a search's news on as fast as MLflow takes it, so that an outage does not end the search."""

    def __init__(self, uri: str, experiment: str | None, observer: Observer) -> None:
        self._experiment = experiment
        self._uri, self._observer, self.uri = uri, observer, shown_uri(uri)
        self.store: Store | None = None
        self._tracker: SearchTracker | None = None
        self._search: Search | None = None
        self._runs: dict[tuple[Role, int], Run] = {}
        self._backlog: dict[tuple[Role, int], Run] = {}
        """The ended runs that MLflow lacks."""
        self._curve_due: dict[tuple[Role, int], float] = {}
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
            self.store = connect(self._uri, self._experiment)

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
                self.store = self.store or connect(self._uri, self._experiment)
                with usable(self.uri):
                    self._reopen()

    def update(self, run: Run) -> None:
        """A run has started, trained another epoch, or ended. Until `open`, which reads all the records, do nothing."""
        if self._search is None:
            return
        place = run.key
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
        elif self.store and self.store.file_faults and self._tracker:
            self._observer.note(
                f"MLflow at {self.uri} has all the metrics, but its artifact store cannot be written "
                f"({self.store.file_faults[0]}). The prompts of {self._tracker.runs_lacking_files} runs are only in "
                "the folder. Once that store is mended, the same command sends all the missing files."
            )

    def _take(self, search: Search) -> None:
        self._search = search
        self._runs = {run.key: run for run in search.runs}
        self._backlog = self._lacking()

    def _lacking(self) -> dict[tuple[Role, int], Run]:
        tracker = self._tracker
        ended = {place: run for place, run in self._runs.items() if run.state != "running"}
        return {place: run for place, run in ended.items() if not (tracker and tracker.holds(run))}

    def _send(self, tracker: SearchTracker, run: Run) -> None:
        place, start = run.key, time.monotonic()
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
        self.store = self.store or connect(self._uri, self._experiment)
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
