"""A run that was trained or scored holds these metrics and tags, and the artifact `prompt.safetensors`.

- `train/loss`, `val/base`, `val/new`, `val/h` and `val/all` are logged by epoch. Validation runs whenever a trial is
  judged, at the end, and in between as often as takes about a tenth of the time.
- `test/base`, `test/new`, `test/h` and `test/all` are its final test scores.
- With `base_classes: all`, `val/balanced` and `test/balanced` take the place of New and H. With `select_on: base`, only
  `val/balanced` does, and with `base_drift` it is `val/penalised`.
- `chosen/*` has what each parameter that was `auto` came to.
- `epochs` counts the epochs that were run, and `seconds` is the run's own training time. `trainable_parameters`,
  `flops_per_image` and `milliseconds_per_image` are its size and its cost.
- `pretune reproduce cross-dataset` and `domain-shift` add `target/NAME`, the accuracy on each target.
- The tag `pretune.state` is the run's state. A pruned trial has MLflow's status `KILLED`.
- `pretune.seed` is the seed of its training, and `pretune.views` counts the views of each shot that it saw.
- Where they apply, `pretune.proposer` says what proposed the trial, `pretune.source` is the trial that it confirms or
  refits, and `pretune.error` says why it failed.
- `pretune.lacks_files` marks a run whose files the artifact store did not take. Running the search again sends them.

Every run, a parent too, has the tag `pretune.select_on`. All but failed and unfinished children also have the other
fields of their [provenance](#provenance): `pretune.published_split`, `pretune.published_backbone`,
`pretune.skipped_images`, `pretune.unlabelled_images`, `pretune.precision`, `pretune.image_precision`, and any
`pretune.revisions`, `pretune.taken_from`, `pretune.protocol` and `pretune.departures`. A child or a single run also has
`pretune.device`.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import yaml

from pretune.errors import cause_of
from pretune.kinds import spell
from pretune.results import EpochScore, Provenance, Result, Score
from pretune.seeds import derive_seed
from pretune.store.manifest import Manifest
from pretune.store.run import OWN_TEMPLATE, Run
from pretune.tracking.store import Store, without_password

if TYPE_CHECKING:
    from mlflow.entities import Run as MlflowRun

PARENT_TAG = "mlflow.parentRunId"
NAME_TAG = "mlflow.runName"
LACKING_TAG = "pretune.lacks_files"
_DESCRIPTION_TAG, _DESCRIBED_TAG = "mlflow.note.content", "pretune.described"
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


def create_run(store: Store, run: Run, name: str, tags: dict[str, str]) -> str:
    tags = {"pretune.role": run.role, **tags}
    return str(store.client.create_run(store.experiment_id, int(run.started * 1000), tags, name).info.run_id)


def find_runs(store: Store, query: str, *, deleted_too: bool = False) -> Iterator["MlflowRun"]:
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


def describe(store: Store, run_id: str, manifest: Manifest, settings: dict[str, Any]) -> None:
    """Attach the resolved settings, the versions and the fingerprints to a run."""
    tags = {f"pretune.version.{name}": version for name, version in manifest.versions.items()}
    tags["pretune.data_fingerprint"] = manifest.data_fingerprint
    tags["pretune.backbone_fingerprint"] = manifest.backbone_fingerprint
    params = {key: spell(value)[:_LONGEST_PARAM] for key, value in settings.items()}
    log_batch(store, run_id, params=params, tags=tags | _provenance_tags(manifest.provenance))


def send_files(store: Store, run_id: str, files: Mapping[str, Path | dict[str, Any]]) -> bool:
    """Each is a file, or a document for one. If the artifact store does not take them, mark the run and say so."""
    try:
        for name, file in files.items() if not store.file_faults else ():
            if isinstance(file, Path):
                store.client.log_artifact(run_id, str(file))
            else:
                store.client.log_text(run_id, yaml.safe_dump(file, sort_keys=False, allow_unicode=True), name)
    except Exception as error:  # of whichever library reaches that store. If MLflow itself is down, the mark fails too.
        store.client.set_tag(run_id, LACKING_TAG, "true")
        store.file_faults.append(without_password(cause_of(error))[:300])
        return False
    if store.file_faults:
        store.client.set_tag(run_id, LACKING_TAG, "true")
    return not store.file_faults


def log_run(store: Store, run_id: str, run: Run) -> None:
    """Fill a run at one go, and end it."""
    readings = [*curve_readings(run.curve), *final_readings(run)]
    log_batch(store, run_id, dict.fromkeys(readings, run.ended), params_of(run), tags_of(run))
    end_run(store, run_id, run)


def end_run(store: Store, run_id: str, run: Run) -> None:
    """The status comes last, so that a run that has it lacks nothing but what its tags say."""
    store.client.set_terminated(run_id, STATUS[run.state], int(run.ended * 1000))


def description_tags(sentences: Iterable[str], tags: Mapping[str, str]) -> dict[str, str]:
    """Return what gives a run with these tags another description, unless the user has written its own."""
    present = tags.get(_DESCRIPTION_TAG, "")
    if present and str(derive_seed(present)) != tags.get(_DESCRIBED_TAG):
        return {}
    text = "\n\n".join(re.sub(r"[\\`*_\[\]<>#|~&]", r"\\\g<0>", each) for each in sentences)[:_LONGEST_PARAM]
    return {} if text == present else {_DESCRIPTION_TAG: text, _DESCRIBED_TAG: str(derive_seed(text))}


def params_of(run: Run) -> dict[str, str]:
    return {name: OWN_TEMPLATE if value is None else spell(value) for name, value in run.params.items()}


def tags_of(run: Run) -> dict[str, str]:
    tags = {"pretune.state": run.state, "pretune.seed": str(run.seed)}
    if run.result:
        tags |= {"pretune.views": str(run.result.views), **_provenance_tags(run.result.provenance)}
    if run.source is not None:
        tags["pretune.source"] = str(run.source)
    if run.proposer:
        tags["pretune.proposer"] = run.proposer
    if run.error:
        tags["pretune.error"] = run.error[:1000]
    return tags


def curve_readings(points: Iterable[EpochScore], val_metric: str = "balanced") -> Iterator[Reading]:
    """Where there is no H, the objective is logged under the name of the search's `val_metric`."""
    for point in points:
        if point.loss is not None:
            yield Reading("train/loss", point.loss, point.epoch)
        if point.val:
            yield from (Reading(name, value, point.epoch) for name, value in _scores("val", point.val))
        if point.val and point.val.h is None and point.objective is not None:
            yield Reading(
                "val/penalised" if val_metric == "penalised" else "val/balanced", round(point.objective, 2), point.epoch
            )


def is_curve(metric: str) -> bool:
    return metric.startswith(("train/", "val/"))


def final_readings(run: Run) -> Iterator[Reading]:
    """Yield what is known only once a run has ended."""
    if run.seconds:
        yield Reading("seconds", round(run.seconds, 2), 0)
    if not (result := run.result):
        return
    yield from (Reading(name, value, run.epochs) for name, value in _scores("test", result.test))
    if (balanced := _balanced(result).get("test")) is not None:
        yield Reading("test/balanced", balanced, run.epochs)
    yield Reading("epochs", run.epochs, 0)
    yield Reading("trainable_parameters", result.trainable_parameters, 0)
    yield from (Reading(f"chosen/{name}", value, 0) for name, value in result.chosen.items())
    if result.cost:
        yield Reading("flops_per_image", result.cost.flops, 0)
        yield Reading("milliseconds_per_image", result.cost.milliseconds, 0)


def result_metrics(prefix: str, result: Result) -> list[tuple[str, float]]:
    scores = [*_scores(f"{prefix}/val", result.val), *_scores(f"{prefix}/test", result.test)]
    return scores + [(f"{prefix}/{split}/balanced", value) for split, value in _balanced(result).items()]


def _scores(prefix: str, score: Score) -> list[tuple[str, float]]:
    return [(f"{prefix}/{name}", value) for name, value in vars(score).items() if value is not None]


def _balanced(result: Result) -> dict[str, float]:
    by_split = asdict(result.balanced) if result.balanced else {}
    return {split: value for split, value in by_split.items() if value is not None}


def _provenance_tags(provenance: Provenance) -> dict[str, str]:
    known = {name: value for name, value in asdict(provenance).items() if value not in (None, [], {})}
    return {f"pretune.{name}": spell(value)[:_LONGEST_PARAM] for name, value in known.items()}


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
