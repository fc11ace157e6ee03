"""What a search or a single training returns."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from pretune.data.draw import Shots
from pretune.data.provenance import Provenance
from pretune.parts.core.parameter import Params
from pretune.runs.decision.figures import Standing
from pretune.runs.decision.quality import Quality
from pretune.runs.decision.verdict import Verdict
from pretune.runs.folder import SearchFolder
from pretune.runs.records import Record, fitted
from pretune.runs.stored import StoredSearch
from pretune.tracking.buffered import BufferedTracker
from pretune.training.history import Cost
from pretune.training.scores import Balanced, Score


@dataclass(frozen=True)
class DatasetResult:
    """A run on one of several data sets."""

    val: Score
    test: Score
    balanced: Balanced | None
    prompt: str | None
    run_id: str | None


@dataclass(frozen=True)
class RunResult:
    """One ended run, of any role. Its fields are those of `--json`."""

    role: str
    number: int
    state: str
    params: Params
    seed: int
    shots: Shots | None
    source: int | None
    epochs: int
    val: Score
    test: Score
    balanced: Balanced | None
    objective: float | None
    """The validation figure that it was ranked by."""
    datasets: dict[str, DatasetResult]
    provenance: Provenance | None
    trainable_parameters: int | None
    cost: Cost | None
    views: int | None
    prompt: str | None
    run_id: str | None
    error: str | None
    chosen: dict[str, float]
    """What the parameters that were `auto` came to."""
    seconds: float | None
    """Its own training time, which a run of format 1 lacks."""
    space: int
    """The version of the space under which it started."""

    @classmethod
    def of(cls, record: Record, folder: SearchFolder, run_id: Callable[[Record, str | None], str | None]) -> Self:
        outcome = record.outcome
        parts = {
            name: DatasetResult(
                each.val, each.test, each.balanced, _text(folder.prompt_path(record, name)), run_id(record, name)
            )
            for name, each in record.datasets.items()
        }
        return cls(
            record.role,
            record.number,
            record.state,
            record.params,
            record.seed,
            record.shots,
            record.source,
            record.epochs,
            outcome.val if outcome else Score(),
            outcome.test if outcome else Score(),
            outcome.balanced if outcome else None,
            round(outcome.objective, 2) if outcome else None,
            parts,
            outcome.provenance if outcome else None,
            outcome.trainable_parameters if outcome else None,
            outcome.cost if outcome else None,
            outcome.views if outcome else None,
            _text(folder.prompt_path(record)),
            run_id(record, None),
            record.error,
            outcome.chosen if outcome else {},
            round(record.seconds, 2) or None,
            record.space,
        )


@dataclass(frozen=True)
class SearchResult:
    """Its fields are those of `search --json`."""

    out: str
    tracking_uri: str
    run_id: str | None
    """There is none if MLflow never answered."""
    select_on: str
    verdict: Verdict | None
    winner: RunResult | None
    """The run with the best prompt."""
    best: RunResult | None
    """The complete trial with the best validation score. If it ran on folds, it has its refit's test and prompt."""
    baselines: list[RunResult]
    trials: list[RunResult]
    confirmations: list[RunResult]
    refits: list[RunResult]
    probes: list[RunResult]
    table: list[Standing]
    """A grid's cells, each over its seeds."""
    provenance: Provenance
    exhausted: bool
    """Whether the search ended because every configuration has run."""
    finished: bool
    """It is not, if the time limit, or trials that only failed, left something to do."""
    round: int
    classifier: Quality | None
    """The winner's, if it was cross-validated on one data set."""

    @classmethod
    def of(cls, search: StoredSearch, tracker: BufferedTracker, *, exhausted: bool, finished: bool) -> Self:
        def trial(record: Record) -> RunResult:
            return RunResult.of(record, search.folder, tracker.run_id_of)

        def ended(role: str) -> list[RunResult]:
            return [trial(record) for record in search.current if record.role == role and record.state != "running"]

        best, qualities = None, [*search.qualities.values()]
        if search.best:
            whole = trial(fitted(search.best, search.records) or search.best)
            best = replace(
                trial(search.best), test=whole.test, prompt=whole.prompt, datasets=whole.datasets, chosen=whole.chosen
            )
        return cls(
            str(search.folder.path),
            tracker.uri,
            tracker.run_id,
            search.settings.select_on,
            search.verdict,
            trial(search.winner) if search.winner else None,
            best,
            baselines=ended("baseline"),
            trials=ended("trial"),
            confirmations=ended("confirmation"),
            refits=ended("refit"),
            probes=ended("probe"),
            table=search.table,
            provenance=search.manifest.provenance,
            exhausted=exhausted,
            finished=finished,
            round=search.manifest.round,
            classifier=qualities[0] if len(qualities) == 1 else None,
        )


def _text(path: Path | None) -> str | None:
    return str(path) if path else None
