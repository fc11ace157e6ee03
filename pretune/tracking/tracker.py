"""A search's records as MLflow runs, one for each. Only the driver talks to MLflow.

Ray's own callback makes a call for each metric, knows no parent run, and logs a resumed trial twice.
"""

import time
from typing import TYPE_CHECKING, NamedTuple

from pretune.decision.search import Search
from pretune.store.run import Run
from pretune.tracking.child import Child
from pretune.tracking.contents import child_params, contents_of, search_tags
from pretune.tracking.parent import Parent
from pretune.tracking.runs import PARENT_TAG, abandon, find_runs
from pretune.tracking.store import Store

if TYPE_CHECKING:
    from mlflow.entities import Run as MlflowRun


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
        for run in search.runs:
            children = [self._children[key] for key in _keys(run) if key in self._children]
            if run.state == "running":
                self._log_child(run, None, is_interrupted=True)
            elif run is winner or not all(child.is_whole for child in children):
                self.log(run)
        self._abandon_twins()
        winner_id = self.run_id_of(winner) if winner else None
        for child in self._children.values():
            child.mark(is_winner=child.run_id == winner_id)
        self.parent.end(search, status, winner_id, self._last_news)

    def _log_child(self, run: Run, dataset: str | None, *, is_interrupted: bool = False) -> None:
        key = _key(run, dataset)
        child = self._children.get(key)
        if child and child.is_whole:
            params, tags = child_params(self._search, run), search_tags(self._search, run)
            if child.lacks(params, tags):
                child.supplement(params, tags)
            return
        contents = contents_of(self._search, self.run_id, run, dataset, is_interrupted=is_interrupted)
        if child is None or child.contradicts(contents.run):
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
