"""Where a search stands, as its folder tells it."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Self

from pretune.decision.pace import seconds_left
from pretune.decision.plan import owed, runs_left
from pretune.decision.search import Search
from pretune.parts.core.parameter import Params
from pretune.store.folder import SearchFolder
from pretune.store.guarding import is_in_use
from pretune.store.run import Role, Run, label

_ROLES: tuple[Role, ...] = ("baseline", "probe", "trial", "refit", "confirmation")
_State = Literal["running", "stopped", "finished"]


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
    """What each run's `objective` measures: `h`, `base`, `new`, `all` or `balanced`."""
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
    """An estimate of the training time that is left, summed over the workers. It is `null` until an epoch has been
    timed.
    """

    @classmethod
    def of(cls, search: Search) -> Self:
        states = Counter((run.role, run.state) for run in search.runs)
        left = runs_left(search)
        counts: dict[str, Counts] = {
            role: Counts(states[role, "complete"], states[role, "pruned"], states[role, "failed"], left[role])
            for role in _ROLES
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
        return round(run.result.objective, 2)
    return next((round(point.objective, 2) for point in reversed(run.curve) if point.objective is not None), None)
