"""What the commands return and print of a search: its result, each run's, and its status."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Self

from pretune.data.draw import Shots
from pretune.decision.forecast import seconds_left
from pretune.decision.groups import GroupSummary
from pretune.decision.plan import owed, runs_left
from pretune.decision.quality import Quality
from pretune.decision.search import Search
from pretune.decision.tally import Tally
from pretune.decision.verdict import Verdict
from pretune.parts.core.parameter import Params
from pretune.results import Balanced, Cost, Provenance, Score, without_tie_break
from pretune.store.folder import SearchFolder
from pretune.store.guarding import is_in_use
from pretune.store.run import SEARCH_ROLES, Run, fitted, label

if TYPE_CHECKING:
    from pretune.tracking.tracker import BufferedTracker

_State = Literal["running", "stopped", "finished"]


@dataclass(frozen=True)
class DatasetResult:
    """A run's results on one of several data sets."""

    val: Score
    """Its validation scores there."""
    test: Score
    """Its test scores there."""
    balanced: Balanced | None
    """With `base_classes: all`, the balanced accuracies. Otherwise it is `null`."""
    prompt: str | None
    """The path of its prompt file for that data set."""
    run_id: str | None
    """The id of this part of the run in MLflow."""
    params: Params
    """Its configuration there, which in a row may differ by data set."""


@dataclass(frozen=True)
class RunResult:
    """One run that has ended, of any role."""

    role: str
    """One of `trial`, `baseline`, `candidate`, `confirmation`, `refit`, `probe`, `ensemble` and `train`."""
    number: int
    """Its number. Each role counts from 0."""
    state: str
    """One of `complete`, `pruned` and `failed`."""
    params: Params
    """The value of every parameter that applies."""
    seed: int
    """The seed of its training."""
    shots: Shots
    """The most training images that it drew from each class."""
    source: int | None
    """The number of the trial that it confirms or refits."""
    epochs: int
    """The number of epochs that were run."""
    val: Score
    """The validation scores after the last of those epochs."""
    test: Score
    """The test scores after the last of those epochs."""
    balanced: Balanced | None
    """With `base_classes: all`, the balanced accuracies. Otherwise it is `null`."""
    objective: float | None
    """The validation score that it was ranked by."""
    datasets: dict[str, DatasetResult]
    """With several data sets, each one's results by name. The run's own scores are then their means, and it has no
    `prompt` of its own.
    """
    provenance: Provenance | None
    """The conditions behind the result."""
    trainable_parameters: int | None
    """The number of parameters that were trained, those of any encoder included."""
    cost: Cost | None
    """What it takes to classify one more image."""
    views: int | None
    """How many views of each shot it saw. With augmentation, fewer than `epochs` only approximates the published
    protocol, in which each epoch has a fresh view.
    """
    prompt: str | None
    """The path of its prompt file."""
    run_id: str | None
    """Its id in MLflow."""
    error: str | None
    """Why it failed."""
    chosen: dict[str, float]
    """What its parameters that were `auto` came to. With several data sets, each one's prompt has its own."""
    seconds: float | None
    """Its own training time, with its part of any shared pass. It is `null` if it was not timed, as a probe is not."""
    space: int
    """The version of the search's space under which it started, counted from 1."""
    row: str | None
    """The name of the row that it is a cell or a candidate of."""
    members: list[tuple[str, int]]
    """The role and the number of each run that it averages, if it is an ensemble."""

    @classmethod
    def of(cls, run: Run, folder: SearchFolder, run_id: Callable[[Run, str | None], str | None]) -> Self:
        result = run.result
        parts = {
            name: DatasetResult(
                each.val,
                each.test,
                each.balanced,
                _text(folder.prompt_path(run, name)),
                run_id(run, name),
                run.params_on(name),
            )
            for name, each in run.datasets.items()
        }
        return cls(
            run.role,
            run.number,
            run.state,
            run.params,
            run.seed,
            run.shots,
            run.source,
            run.epochs,
            result.val if result else Score(),
            result.test if result else Score(),
            result.balanced if result else None,
            result.validated if result else None,
            parts,
            result.provenance if result else None,
            result.trainable_parameters if result else None,
            result.cost if result else None,
            result.views if result else None,
            _text(folder.prompt_path(run)),
            run_id(run, None),
            run.error,
            result.chosen if result else {},
            round(run.seconds, 2) or None,
            run.space,
            run.row,
            [*run.sources] if run.role == "ensemble" else [],
        )


@dataclass(frozen=True)
class SearchResult:
    """The result of a whole search."""

    out: str
    """The path of the search's folder."""
    tracking_uri: str
    """MLflow's store, without any password."""
    run_id: str | None
    """The id of the search's parent run in MLflow. Every `run_id` is `null` until MLflow has that run."""
    select_on: str
    """What the choices were made on."""
    verdict: Verdict | None
    """What the search concludes. It is `null` if nothing is chosen."""
    winner: RunResult | None
    """The run with the best prompt, or `null`. With `members`, that is their ensemble."""
    best: RunResult | None
    """The complete trial with the best validation score, or `null`. With `select_on: base_folds`, it has the `test` and
    the `prompt` of its refit.
    """
    baselines: list[RunResult]
    """The runs that needed no search. The first is zero-shot."""
    trials: list[RunResult]
    """The trials that have ended."""
    confirmations: list[RunResult]
    """The runs that repeated the best trials and the defaults on fresh seeds."""
    refits: list[RunResult]
    """The runs that trained a trial's configuration on all the base classes, after it had run on folds."""
    probes: list[RunResult]
    """The linear probes that were fitted for comparison."""
    table: list[GroupSummary]
    """For rows or a grid, each configuration's scores over its seeds."""
    provenance: Provenance
    """The conditions behind the results. Unlike a run's, they name no `device`."""
    exhausted: bool
    """Whether the search ended because every configuration has run."""
    finished: bool
    """This is false if `time_limit`, or trials that only failed, left something to do."""
    round: int
    """A classifier begins a new round whenever its data has changed. This counts them from 1, and all the runs here
    belong to that round.
    """
    classifier: Quality | None
    """How good the winner is, if it was cross-validated on one data set. Otherwise it is `null`."""
    candidates: list[RunResult]
    """The runs of the rows' searches. The best of each is then trained on every seed, as trials."""
    ensembles: list[RunResult]
    """Any ensemble of the best trials, and any of the best configuration's seeds."""
    tally: Tally = field(compare=False)
    """What this command found to keep, to redo and to train."""

    @classmethod
    def of(cls, search: Search, tracker: "BufferedTracker", tally: Tally) -> Self:
        def trial(run: Run) -> RunResult:
            return RunResult.of(run, search.folder, tracker.run_id_of)

        def ended(role: str) -> list[RunResult]:
            return [trial(run) for run in search.current if run.role == role and run.state != "running"]

        best, qualities = None, [*search.qualities.values()]
        if search.best:
            whole = trial(fitted(search.best, search.runs) or search.best)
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
            exhausted=search.is_exhausted,
            finished=not owed(search),
            round=search.manifest.round,
            classifier=qualities[0] if len(qualities) == 1 else None,
            candidates=ended("candidate"),
            ensembles=[*map(trial, search.ensembles)],
            tally=tally,
        )


def _text(path: Path | None) -> str | None:
    return str(path) if path else None


@dataclass(frozen=True)
class Counts:
    """How many runs of one role are in each state."""

    complete: int
    """The runs that trained to their end."""
    pruned: int
    """The runs that were stopped early."""
    failed: int
    """The runs that failed."""
    left: int
    """The runs that are still to end, those that have begun included."""


@dataclass(frozen=True)
class RunProgress:
    """One run, as far as it has come."""

    name: str
    """What pretune calls the run, such as `trial 3`."""
    role: str
    """Its role, such as `trial` or `baseline`."""
    number: int
    """Its number among the runs of that role."""
    params: Params
    """The value of every parameter that applies."""
    epochs: int
    """The number of epochs that it has run."""
    objective: float | None
    """Its latest validation score."""

    @classmethod
    def of(cls, run: Run) -> Self:
        return cls(label(run), run.role, run.number, run.params, run.epochs, latest_objective(run))


@dataclass(frozen=True)
class Status:
    """Where a search stands. While a new search encodes its images, only `out` and `state` are filled in."""

    out: str
    """The path of the search's folder."""
    state: _State
    """One of `running`, `stopped` and `finished`. A stopped search has runs left, and `pretune search --out` would
    go on with them.
    """
    metric: str | None = None
    """What each run's `objective` measures: `h`, `base`, `new`, `all`, `balanced` or `penalised`."""
    runs: dict[str, Counts] = field(default_factory=dict)
    """The counts for each role. Refits and confirmations count from the start, and their number may change with the
    leading trials.
    """
    begun: list[RunProgress] = field(default_factory=list)
    """The runs that are running or were interrupted, as of their latest checkpoints."""
    best: RunProgress | None = None
    """The best complete trial so far, or `null`."""
    winner: RunProgress | None = None
    """The run with the best prompt so far, or `null`."""
    seconds_left: int | None = None
    """An estimate of the training time that is left, summed over the workers. It is `null` until each method,
    and a few trials, have been timed.
    """

    @classmethod
    def of(cls, search: Search) -> Self:
        states = Counter((run.role, run.state) for run in search.runs)
        left = runs_left(search)
        counts: dict[str, Counts] = {
            role: Counts(states[role, "complete"], states[role, "pruned"], states[role, "failed"], left[role])
            for role in SEARCH_ROLES
        }
        seconds = seconds_left(search, owed(search)) if left else 0
        state: _State = "stopped" if left else "finished"
        return cls(
            str(search.folder.path),
            "running" if is_in_use(search.folder.path) else state,
            search.val_metric,
            counts,
            [RunProgress.of(run) for run in search.runs if run.state == "running"],
            RunProgress.of(search.best) if search.best else None,
            RunProgress.of(search.winner) if search.winner else None,
            None if seconds is None else round(seconds),
        )


def is_starting(path: Path) -> bool:
    """A new search holds its folder while it encodes its images, and only then writes anything there."""
    return is_in_use(path) and not SearchFolder.latest(path).manifest()


def latest_objective(run: Run) -> float | None:
    if run.result:
        return run.result.validated
    points = ((point.objective, point) for point in run.curve if point.objective is not None)
    scores = (without_tie_break(objective, point.val, point.balanced) for objective, point in points)
    return [None, *scores][-1]
