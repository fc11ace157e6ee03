"""What one MLflow run holds."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from pretune.data.provenance import Provenance
from pretune.kinds import spell
from pretune.runs.naming import OWN_TEMPLATE
from pretune.runs.records import Manifest, Record
from pretune.tracking.store import Store
from pretune.training.history import Outcome
from pretune.training.scores import Score

_STATUS = {"complete": "FINISHED", "pruned": "KILLED", "failed": "FAILED"}
# MLflow's limit, which a map of class names can pass. `search.yaml` has it whole.
_LONGEST_PARAM = 6000


def create_run(store: Store, record: Record, name: str, tags: dict[str, str]) -> str:
    tags = {"pretune.role": record.role, **tags}
    return str(store.client.create_run(store.experiment_id, int(record.started * 1000), tags, name).info.run_id)


def describe(store: Store, run_id: str, document: dict[str, Any], manifest: Manifest, settings: dict[str, Any]) -> None:
    """Attach the resolved settings, the versions and the fingerprints to a run."""
    tags = {f"pretune.version.{name}": version for name, version in manifest.versions.items()}
    tags["pretune.data_fingerprint"] = manifest.data_fingerprint
    tags["pretune.backbone_fingerprint"] = manifest.backbone_fingerprint
    params = {key: spell(value)[:_LONGEST_PARAM] for key, value in settings.items()}
    log_batch(store, run_id, 0, [], params, tags | _provenance_tags(manifest.provenance))
    store.client.log_text(run_id, yaml.safe_dump(document, sort_keys=False, allow_unicode=True), "search.yaml")


def log_record(
    store: Store, run_id: str, record: Record, prompt: Path | None, more: Mapping[str, str] | None = None
) -> None:
    """Fill a run and end it. Doing so twice changes nothing, since every point has the same time stamp.

    `more` has parameters to log unless the record has them.
    """
    metrics = [("train/loss", point.loss, point.epoch) for point in record.curve if point.loss is not None]
    for point in record.curve:
        metrics += [(name, value, point.epoch) for name, value in _scores("val", point.val or Score())]
        if point.val and point.val.h is None and point.objective is not None:
            metrics.append(("val/balanced", round(point.objective, 2), point.epoch))
    params = {
        **(more or {}),
        **{name: OWN_TEMPLATE if value is None else spell(value) for name, value in record.params.items()},
    }
    tags = {"pretune.state": record.state, "pretune.seed": str(record.seed)}
    if record.outcome:
        metrics += [(name, value, record.epochs) for name, value in _scores("test", record.outcome.test)]
        metrics += [("epochs", record.epochs, 0), ("trainable_parameters", record.outcome.trainable_parameters, 0)]
        metrics += [(f"chosen/{name}", value, 0) for name, value in record.outcome.chosen.items()]
        if cost := record.outcome.cost:
            metrics += [("flops_per_image", cost.flops, 0), ("milliseconds_per_image", cost.milliseconds, 0)]
        if (balanced := _balanced(record.outcome).get("test")) is not None:
            metrics.append(("test/balanced", balanced, record.epochs))
        tags |= {"pretune.views": str(record.outcome.views), **_provenance_tags(record.outcome.provenance)}
    if record.source is not None:
        tags["pretune.source"] = str(record.source)
    if record.proposer:
        tags["pretune.proposer"] = record.proposer
    if record.error:
        tags["pretune.error"] = record.error[:1000]
    log_batch(store, run_id, record.ended, metrics, params, tags)
    if prompt:
        store.client.log_artifact(run_id, str(prompt))
    store.client.set_terminated(run_id, _STATUS[record.state], int(record.ended * 1000))


def outcome_metrics(prefix: str, outcome: Outcome) -> list[tuple[str, float]]:
    scores = [*_scores(f"{prefix}/val", outcome.val), *_scores(f"{prefix}/test", outcome.test)]
    return scores + [(f"{prefix}/{split}/balanced", value) for split, value in _balanced(outcome).items()]


def _scores(prefix: str, score: Score) -> list[tuple[str, float]]:
    return [(f"{prefix}/{name}", value) for name, value in asdict(score).items() if value is not None]


def _balanced(outcome: Outcome) -> dict[str, float]:
    by_split = asdict(outcome.balanced) if outcome.balanced else {}
    return {split: value for split, value in by_split.items() if value is not None}


def _provenance_tags(provenance: Provenance) -> dict[str, str]:
    return {f"pretune.{name}": spell(value) for name, value in asdict(provenance).items() if value not in (None, [])}


def log_batch(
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
