"""A run that was trained or scored holds these metrics and tags, and the artifact `prompt.safetensors`.

- `train/loss`, `val/base`, `val/new`, `val/h` and `val/all` are logged by epoch. Validation runs whenever a trial is
  judged, at the end, and in between as often as takes about a tenth of the time.
- `test/base`, `test/new`, `test/h` and `test/all` are its final test scores.
- With `base_classes: all`, `val/balanced` and `test/balanced` take the place of New and H. With `select_on: base`, only
  `val/balanced` does.
- `chosen/*` has what each parameter that was `auto` came to.
- `epochs` counts the epochs that were run, and `seconds` is the run's own training time. `trainable_parameters`,
  `flops_per_image` and `milliseconds_per_image` are its size and its cost.
- `pretune reproduce cross-dataset` and `domain-shift` add `target/NAME`, the accuracy on each target.
- The tag `pretune.state` is the run's state. A pruned trial has MLflow's status `KILLED`.
- `pretune.seed` is the seed of its training, and `pretune.views` counts the views of each shot that it saw.
- Where they apply, `pretune.proposer` says what proposed the trial, `pretune.source` is the trial that it confirms or
  refits, and `pretune.error` says why it failed.

Every run, a parent too, has the tag `pretune.select_on`. All but failed and unfinished children also have the other
fields of their [provenance](#provenance): `pretune.published_split`, `pretune.published_backbone`,
`pretune.skipped_images`, `pretune.precision`, and any `pretune.protocol` and `pretune.departures`. A child or a single
run also has `pretune.device`.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import yaml

from pretune.data.provenance import Provenance
from pretune.kinds import spell
from pretune.runs.naming import OWN_TEMPLATE
from pretune.runs.records import Manifest, Record
from pretune.tracking.store import Store
from pretune.training.history import Outcome, Point
from pretune.training.scores import Score

if TYPE_CHECKING:
    from mlflow.entities import Run

PARENT_TAG = "mlflow.parentRunId"
NAME_TAG = "mlflow.runName"
ABANDONED = "abandoned by pretune"
"""The name of a run that pretune has deleted, which tells it from one that the user has."""
STATUS = {"complete": "FINISHED", "pruned": "KILLED", "failed": "FAILED"}
"""MLflow's, for each state in which a run can end."""
# MLflow's limit, which a map of class names can pass. `search.yaml` has it whole.
_LONGEST_PARAM = 6000


class Reading(NamedTuple):
    """A metric's value at one step."""

    name: str
    value: float
    step: int


def create_run(store: Store, record: Record, name: str, tags: dict[str, str]) -> str:
    tags = {"pretune.role": record.role, **tags}
    return str(store.client.create_run(store.experiment_id, int(record.started * 1000), tags, name).info.run_id)


def find_runs(store: Store, query: str, *, deleted_too: bool = False) -> Iterator["Run"]:
    from mlflow.entities import ViewType

    kinds, token = ViewType.ALL if deleted_too else ViewType.ACTIVE_ONLY, None
    while True:
        page = store.client.search_runs([store.experiment_id], query, kinds, page_token=token)
        yield from (run for run in page if run.info.run_name != ABANDONED)
        if not (token := page.token):
            return


def abandon(store: Store, run_id: str) -> None:
    store.client.update_run(run_id, "KILLED", ABANDONED)
    store.client.delete_run(run_id)


def describe(store: Store, run_id: str, document: dict[str, Any], manifest: Manifest, settings: dict[str, Any]) -> None:
    """Attach the resolved settings, the versions and the fingerprints to a run."""
    tags = {f"pretune.version.{name}": version for name, version in manifest.versions.items()}
    tags["pretune.data_fingerprint"] = manifest.data_fingerprint
    tags["pretune.backbone_fingerprint"] = manifest.backbone_fingerprint
    params = {key: spell(value)[:_LONGEST_PARAM] for key, value in settings.items()}
    log_batch(store, run_id, params=params, tags=tags | _provenance_tags(manifest.provenance))
    log_yaml(store, run_id, document, "search.yaml")


def log_yaml(store: Store, run_id: str, document: dict[str, Any], path: str) -> None:
    store.client.log_text(run_id, yaml.safe_dump(document, sort_keys=False, allow_unicode=True), path)


def log_record(store: Store, run_id: str, record: Record, prompt: Path | None) -> None:
    """Fill a run at one go, and end it."""
    readings = [*curve_readings(record.curve), *final_readings(record)]
    log_batch(store, run_id, dict.fromkeys(readings, record.ended), params_of(record), tags_of(record))
    end_run(store, run_id, record, prompt)


def end_run(store: Store, run_id: str, record: Record, prompt: Path | None) -> None:
    """The status comes last, so that a run that has it lacks nothing."""
    if prompt:
        store.client.log_artifact(run_id, str(prompt))
    store.client.set_terminated(run_id, STATUS[record.state], int(record.ended * 1000))


def params_of(record: Record) -> dict[str, str]:
    return {name: OWN_TEMPLATE if value is None else spell(value) for name, value in record.params.items()}


def tags_of(record: Record) -> dict[str, str]:
    tags = {"pretune.state": record.state, "pretune.seed": str(record.seed)}
    if record.outcome:
        tags |= {"pretune.views": str(record.outcome.views), **_provenance_tags(record.outcome.provenance)}
    if record.source is not None:
        tags["pretune.source"] = str(record.source)
    if record.proposer:
        tags["pretune.proposer"] = record.proposer
    if record.error:
        tags["pretune.error"] = record.error[:1000]
    return tags


def curve_readings(points: Iterable[Point]) -> Iterator[Reading]:
    for point in points:
        if point.loss is not None:
            yield Reading("train/loss", point.loss, point.epoch)
        if point.val:
            yield from (Reading(name, value, point.epoch) for name, value in _scores("val", point.val))
        if point.val and point.val.h is None and point.objective is not None:
            yield Reading("val/balanced", round(point.objective, 2), point.epoch)


def is_curve(metric: str) -> bool:
    return metric.startswith(("train/", "val/"))


def final_readings(record: Record) -> Iterator[Reading]:
    """Yield what is known only once a run has ended."""
    if record.seconds:
        yield Reading("seconds", round(record.seconds, 2), 0)
    if not (outcome := record.outcome):
        return
    yield from (Reading(name, value, record.epochs) for name, value in _scores("test", outcome.test))
    if (balanced := _balanced(outcome).get("test")) is not None:
        yield Reading("test/balanced", balanced, record.epochs)
    yield Reading("epochs", record.epochs, 0)
    yield Reading("trainable_parameters", outcome.trainable_parameters, 0)
    yield from (Reading(f"chosen/{name}", value, 0) for name, value in outcome.chosen.items())
    if outcome.cost:
        yield Reading("flops_per_image", outcome.cost.flops, 0)
        yield Reading("milliseconds_per_image", outcome.cost.milliseconds, 0)


def outcome_metrics(prefix: str, outcome: Outcome) -> list[tuple[str, float]]:
    scores = [*_scores(f"{prefix}/val", outcome.val), *_scores(f"{prefix}/test", outcome.test)]
    return scores + [(f"{prefix}/{split}/balanced", value) for split, value in _balanced(outcome).items()]


def _scores(prefix: str, score: Score) -> list[tuple[str, float]]:
    return [(f"{prefix}/{name}", value) for name, value in vars(score).items() if value is not None]


def _balanced(outcome: Outcome) -> dict[str, float]:
    by_split = asdict(outcome.balanced) if outcome.balanced else {}
    return {split: value for split, value in by_split.items() if value is not None}


def _provenance_tags(provenance: Provenance) -> dict[str, str]:
    return {f"pretune.{name}": spell(value) for name, value in asdict(provenance).items() if value not in (None, [])}


def log_batch(
    store: Store,
    run_id: str,
    readings: Mapping[Reading, float] | None = None,
    params: Mapping[str, str] | None = None,
    tags: Mapping[str, str] | None = None,
) -> None:
    """Each reading comes with its time stamp. MLflow ignores one that it already holds with the same stamp."""
    from mlflow.entities import Metric, Param, RunTag

    store.client.log_batch(
        run_id,
        [Metric(name, value, int(when * 1000), step) for (name, value, step), when in (readings or {}).items()],
        [Param(name, value) for name, value in (params or {}).items()],
        [RunTag(name, value) for name, value in (tags or {}).items()],
    )
