"""Records as MLflow runs. Only the driver talks to MLflow, and only about runs that have ended.

Ray's own callback makes a call for each metric, knows no parent run, and logs a resumed trial twice.
"""

import time
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from pretune.data.provenance import Provenance
from pretune.errors import cause_of
from pretune.options import spell
from pretune.search.folder import SearchFolder
from pretune.search.observer import Observer
from pretune.search.records import Manifest, Record, ranked
from pretune.search.spec import Spec
from pretune.search.store import Store, without_password
from pretune.training.history import Outcome
from pretune.training.scores import Score

_STATUS = {"complete": "FINISHED", "pruned": "KILLED", "failed": "FAILED"}
# MLflow's parallel coordinates hide a run that lacks one of the chosen parameters.
_IDLE = "n/a"
# MLflow's limit, which a map of class names can pass. `search.yaml` has it whole.
_LONGEST_PARAM = 6000

# A role, a number and a start time: a number is used again when the user deletes a trial's folder.
_Key = tuple[str, int, int]


class SearchTracker:
    """A search's parent run and its children. What MLflow already holds is found there, and not logged again."""

    def __init__(self, store: Store, folder: SearchFolder, spec: Spec, manifest: Manifest, observer: Observer) -> None:
        self._store, self._folder, self._spec, self._observer = store, folder, spec, observer
        self._failing = False
        client = store.client
        parents = client.search_runs([store.experiment_id], f"tags.`pretune.search_id` = '{manifest.search_id}'")
        tags = {"pretune.role": "search", "pretune.search_id": manifest.search_id}
        parent = parents[0] if parents else client.create_run(store.experiment_id, None, tags, folder.path.name)
        self.run_id: str = parent.info.run_id
        client.update_run(self.run_id, "RUNNING")
        describe(store, self.run_id, spec, manifest, manifest.identity)

        self._children: dict[_Key, str] = {}
        self._whole: set[_Key] = set()
        for child in self._stored_children():
            key = (child.data.tags["pretune.role"], int(child.data.tags["pretune.number"]), child.info.start_time)
            self._children[key] = child.info.run_id
            if child.info.status != "RUNNING" or child.info.lifecycle_stage != "active":
                self._whole.add(key)

    def run_id_of(self, record: Record) -> str | None:
        return self._children.get(_key(record))

    def log(self, record: Record) -> None:
        """Log an ended run, unless MLflow has failed: `close` tries those again."""
        key = _key(record)
        if key in self._whole or self._failing:
            return
        try:
            if key not in self._children:
                tags = {"mlflow.parentRunId": self.run_id, "pretune.number": str(record.number)}
                self._children[key] = create_run(self._store, record, tags)
            log_record(
                self._store, self._children[key], record, self._folder.prompt_path(record), self._spec.space.searched
            )
            self._whole.add(key)
        except Exception as error:  # the records are safe, so nothing that MLflow raises should end the search
            self._report(error)

    def close(self, records: list[Record], status: str) -> None:
        self._failing = False
        for record in records:
            self.log(record)
        if self._failing:
            return
        try:
            for best in ranked(records)[:1]:
                assert best.outcome
                scores = [*_scores("best/val", best.outcome.val), *_scores("best/test", best.outcome.test)]
                scores += [(f"best/{split}/balanced", value) for split, value in _balanced(best.outcome).items()]
                metrics = [(name, value, len(records)) for name, value in scores]
                _log_batch(self._store, self.run_id, time.time(), metrics, {}, {"pretune.best": str(best.number)})
            self._store.client.set_terminated(self.run_id, status)
        except Exception as error:
            self._report(error)

    def _report(self, error: Exception) -> None:
        self._failing = True
        self._observer.note(
            f"MLflow failed ({without_password(cause_of(error))}). "
            "The results are safe in the folder, and running the same command again sends them."
        )

    def _stored_children(self) -> Iterator[Any]:
        from mlflow.entities import ViewType

        query, token = f"tags.`mlflow.parentRunId` = '{self.run_id}' AND tags.`pretune.number` != ''", None
        while True:
            page = self._store.client.search_runs([self._store.experiment_id], query, ViewType.ALL, page_token=token)
            yield from page
            if not (token := page.token):
                return


def create_run(store: Store, record: Record, tags: dict[str, str]) -> str:
    tags = {"pretune.role": record.role, **tags}
    name = record.label + (f" '{record.params['template']}'" if record.label == "zero-shot" else "")
    if record.state == "pruned":  # the UI draws a stopped run like a failed one
        name += " (pruned)"
    return str(store.client.create_run(store.experiment_id, int(record.started * 1000), tags, name).info.run_id)


def describe(store: Store, run_id: str, spec: Spec, manifest: Manifest, settings: dict[str, Any]) -> None:
    """Attach the resolved settings, the versions and the fingerprints to a run."""
    tags = {f"pretune.version.{name}": version for name, version in manifest.versions.items()}
    tags["pretune.data_fingerprint"] = manifest.data_fingerprint
    tags["pretune.backbone_fingerprint"] = manifest.backbone_fingerprint
    params = {key: spell(value)[:_LONGEST_PARAM] for key, value in settings.items()}
    _log_batch(store, run_id, 0, [], params, tags | _provenance_tags(manifest.provenance))
    store.client.log_text(
        run_id, yaml.safe_dump(spec.as_document(), sort_keys=False, allow_unicode=True), "search.yaml"
    )


def log_record(store: Store, run_id: str, record: Record, prompt: Path | None, searched: Iterable[str] = ()) -> None:
    """Fill a run and end it. Doing so twice changes nothing, since every point has the same time stamp."""
    metrics = [("train/loss", point.loss, point.epoch) for point in record.curve if point.loss is not None]
    for point in record.curve:
        metrics += [(name, value, point.epoch) for name, value in _scores("val", point.val or Score())]
        if point.val and point.val.h is None and point.objective is not None:
            metrics.append(("val/balanced", round(point.objective, 2), point.epoch))
    params = dict.fromkeys(searched, _IDLE) | {name: spell(value) for name, value in record.params.items()}
    tags = {"pretune.state": record.state, "pretune.seed": str(record.seed)}
    if record.outcome:
        metrics += [(name, value, record.epochs) for name, value in _scores("test", record.outcome.test)]
        metrics += [("epochs", record.epochs, 0), ("trainable_parameters", record.outcome.trainable_parameters, 0)]
        if cost := record.outcome.cost:
            metrics += [("flops_per_image", cost.flops, 0), ("milliseconds_per_image", cost.milliseconds, 0)]
        if (balanced := _balanced(record.outcome).get("test")) is not None:
            metrics.append(("test/balanced", balanced, record.epochs))
        tags |= {"pretune.views": str(record.outcome.views), **_provenance_tags(record.outcome.provenance)}
    if record.proposer:
        tags["pretune.proposer"] = record.proposer
    if record.error:
        tags["pretune.error"] = record.error[:1000]
    _log_batch(store, run_id, record.ended, metrics, params, tags)
    if prompt:
        store.client.log_artifact(run_id, str(prompt))
    store.client.set_terminated(run_id, _STATUS[record.state], int(record.ended * 1000))


def _key(record: Record) -> _Key:
    return record.role, record.number, int(record.started * 1000)


def _scores(prefix: str, score: Score) -> list[tuple[str, float]]:
    return [(f"{prefix}/{name}", value) for name, value in asdict(score).items() if value is not None]


def _balanced(outcome: Outcome) -> dict[str, float]:
    by_split = asdict(outcome.balanced) if outcome.balanced else {}
    return {split: value for split, value in by_split.items() if value is not None}


def _provenance_tags(provenance: Provenance) -> dict[str, str]:
    return {f"pretune.{name}": spell(value) for name, value in asdict(provenance).items()}


def _log_batch(
    store: Store,
    run_id: str,
    when: float,
    metrics: list[tuple[str, float, int]],
    params: dict[str, str],
    tags: dict[str, str],
) -> None:
    from mlflow.entities import Metric, Param, RunTag

    store.client.log_batch(
        run_id,
        [Metric(name, value, int(when * 1000), step) for name, value, step in metrics],
        [Param(name, value) for name, value in params.items()],
        [RunTag(name, value) for name, value in tags.items()],
    )
