"""A search is one parent run, whose tag `pretune.role` is `search`. It ends when its last child did.

- Its description has the verdict, as the winner's has, unless you have written one.
- Its parameters are the settings and the first version of the space. What version N changed is under `space/N/NAME`.
- Its metrics `best/val/*` and `best/test/*` are the scores of the best trial. `winner/val/*` and `winner/test/*` are
  those of the best prompt.
- Its artifacts are the latest settings as `search.yaml`, each version of the space as `spaces/N.yaml`, and any report.
- Its tag `pretune.search_id` identifies the search, and `pretune.space` is the latest version of the space.
  `pretune.best` is the number of the best trial, and `pretune.winner` is the id of the run with the best prompt.
- The tags `pretune.version.*` have the libraries' versions. `pretune.data_fingerprint` and
  `pretune.backbone_fingerprint` are hashes of the data and of the weights.
"""

import time
from dataclasses import replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from pretune.config.keys import apart_from
from pretune.decision.search import Search
from pretune.decision.wording import outcome
from pretune.store.manifest import Manifest
from pretune.store.run import fitted
from pretune.tracking.runs import (
    LACKING_TAG,
    PARENT_TAG,
    Reading,
    abandon,
    describe,
    description_tags,
    find_runs,
    log_batch,
    result_metrics,
    send_files,
)
from pretune.tracking.store import Store

if TYPE_CHECKING:
    from mlflow.entities import Run as MlflowRun

SEARCH_TAG = "pretune.search"
"""A child's search, by which it is found if its parent is gone for good."""
_SPACE_TAG = "pretune.space"


def find_parent(store: Store, manifest: Manifest) -> "MlflowRun | None":
    """A parent that was deleted still counts, unless all its children were deleted too."""
    parents = [*find_runs(store, _parents_query(manifest), deleted_too=True)]
    for parent in sorted(parents, key=_is_deleted):
        children = f"tags.`{PARENT_TAG}` = '{parent.info.run_id}'"
        if not _is_deleted(parent) or store.client.search_runs([store.experiment_id], children, max_results=1):
            return parent
    return None


class Parent:
    """Finds a search's parent run, or else creates it, and keeps it up to date."""

    def __init__(self, store: Store, search: Search) -> None:
        self._store, self._search = store, search
        self.run_id: str = (find_parent(store, search.manifest) or self._create()).info.run_id
        self._adopt_orphans()

    def begin(self) -> None:
        self._describe(self._current())
        self._store.client.update_run(self.run_id, "RUNNING")
        self._stop_earlier_round()

    def end(self, search: Search, status: str, winner_id: str | None, last_news: float) -> None:
        """It ends when its last run did, or at the `last_news` of one, however much later this is called."""
        run = self._current()
        if LACKING_TAG in run.data.tags or int(run.data.tags.get(_SPACE_TAG, 0)) < len(search.manifest.spaces):
            self._describe(run)
        # A request that timed out and was sent again may have made it twice.
        for twin in [*find_runs(self._store, f"{_parents_query(search.manifest)} AND attributes.status = 'RUNNING'")]:
            if twin.info.run_id != self.run_id:
                abandon(self._store, twin.info.run_id)
        self._conclude(run, search, winner_id)
        latest = max([last_news, *(run.ended for run in search.runs)])
        ended = max(int(latest * 1000), run.info.start_time, run.info.end_time or 0)
        if (run.info.status, run.info.end_time) != (status, ended):
            self._store.client.set_terminated(self.run_id, status, ended)

    def _create(self) -> "MlflowRun":
        search = self._search
        started = min([time.time(), *(run.started for run in search.runs if run.started)])
        tags = {"pretune.role": "search", "pretune.search_id": search.manifest.search_id}
        return self._store.client.create_run(self._store.experiment_id, int(started * 1000), tags, search.name)

    def _adopt_orphans(self) -> None:
        query = f"tags.`{SEARCH_TAG}` = '{self._search.manifest.search_id}' AND tags.`{PARENT_TAG}` != '{self.run_id}'"
        for orphan in [*find_runs(self._store, query)]:
            self._store.client.set_tag(orphan.info.run_id, PARENT_TAG, self.run_id)

    def _stop_earlier_round(self) -> None:
        """A round that was killed never goes on, once the data has changed."""
        folder = self._search.folder
        if folder.round == 1 or not (earlier := replace(folder, round=folder.round - 1).manifest()):
            return
        for query in (_parents_query(earlier), f"tags.`{SEARCH_TAG}` = '{earlier.search_id}'"):
            for run in [*find_runs(self._store, f"{query} AND attributes.status = 'RUNNING'")]:
                self._store.client.update_run(run.info.run_id, "KILLED")

    def _current(self) -> "MlflowRun":
        """Return the run as it is now, and bring it back if it was deleted."""
        run = self._store.client.get_run(self.run_id)
        if _is_deleted(run):
            self._store.client.restore_run(self.run_id)
        return run

    def _describe(self, run: "MlflowRun") -> None:
        search, versions = self._search, self._search.manifest.spaces
        new = {key: value for key, value in _params(search.manifest).items() if key not in run.data.params}
        describe(self._store, self.run_id, search.manifest, new)
        was_lacking = LACKING_TAG in run.data.tags
        logged = 0 if was_lacking else int(run.data.tags.get(_SPACE_TAG, 0))
        files = {"search.yaml": search.definition.as_document()}
        for number, version in enumerate(versions[logged:], logged + 1):
            files[f"spaces/{number}.yaml"] = {"parameters": version.parameters}
        if send_files(self._store, self.run_id, files) and was_lacking:
            self._store.client.delete_tag(self.run_id, LACKING_TAG)
        self._store.client.set_tag(self.run_id, _SPACE_TAG, str(len(versions)))

    def _conclude(self, run: "MlflowRun", search: Search, winner_id: str | None) -> None:
        scores, tags = [], description_tags(outcome(search), run.data.tags)
        if (best := search.best) and (result := (fitted(best, search.runs) or best).result):
            scores += result_metrics("best", result)
            tags["pretune.best"] = str(best.number)
        if (winner := search.winner) and winner.result:
            scores += result_metrics("winner", winner.result)
            tags["pretune.winner"] = winner_id or ""
        step = sum(run.state != "running" for run in search.runs)
        changed = [Reading(name, value, step) for name, value in scores if run.data.metrics.get(name) != value]
        log_batch(self._store, self.run_id, dict.fromkeys(changed, time.time()), tags=tags)


def _params(manifest: Manifest) -> dict[str, Any]:
    """Return the search as it began, and what each later version changed. MLflow lets no parameter change."""
    versions = [version.parameters for version in manifest.spaces]
    settings = apart_from(manifest.once_given, manifest.shaping_settings)
    params = settings | manifest.unvaried | versions[0]
    for number, (old, new) in enumerate(pairwise(versions), 2):
        changed = (name for name in old | new if old.get(name) != new.get(name))
        params |= {f"space/{number}/{name}": new.get(name, "unset") for name in changed}
    return params


def _parents_query(manifest: Manifest) -> str:
    return f"tags.`pretune.search_id` = '{manifest.search_id}'"


def _is_deleted(run: "MlflowRun") -> bool:
    return bool(run.info.lifecycle_stage != "active")
