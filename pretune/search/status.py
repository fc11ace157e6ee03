"""Where a search stands, as its folder tells it."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Self

from pretune.parts.core.parameter import Params
from pretune.runs.folder import SearchFolder
from pretune.runs.naming import label
from pretune.runs.occupancy import is_in_use
from pretune.runs.records import Record, Role
from pretune.runs.stored import StoredSearch
from pretune.search.outlook import Outlook

_ROLES: tuple[Role, ...] = ("baseline", "probe", "trial", "refit", "confirmation")
_State = Literal["running", "stopped", "finished"]


@dataclass(frozen=True)
class Counts:
    """The runs of one role."""

    complete: int
    pruned: int
    failed: int
    left: int
    """Those that have begun included."""


@dataclass(frozen=True)
class Glimpse:
    """One run, as far as it has come."""

    name: str
    role: str
    number: int
    params: Params
    epochs: int
    objective: float | None

    @classmethod
    def of(cls, run: Record) -> Self:
        return cls(label(run), run.role, run.number, run.params, run.epochs, latest_objective(run))


@dataclass(frozen=True)
class Status:
    """Its fields are those of `status FOLDER --json`."""

    out: str
    state: _State
    metric: str | None = None
    runs: dict[str, Counts] = field(default_factory=dict)
    begun: list[Glimpse] = field(default_factory=list)
    """The runs that have started and not ended."""
    best: Glimpse | None = None
    winner: Glimpse | None = None
    seconds_left: int | None = None

    @classmethod
    def of(cls, search: StoredSearch) -> Self:
        outlook = Outlook(search)
        states = Counter((run.role, run.state) for run in search.records)
        left = outlook.left
        counts: dict[str, Counts] = {
            role: Counts(states[role, "complete"], states[role, "pruned"], states[role, "failed"], left[role])
            for role in _ROLES
        }
        seconds = outlook.seconds_left if left else 0
        state: _State = "stopped" if left else "finished"
        return cls(
            str(search.folder.path),
            "running" if is_in_use(search.folder.path) else state,
            validation_metric(search),
            counts,
            [Glimpse.of(run) for run in search.records if run.state == "running"],
            Glimpse.of(search.best) if search.best else None,
            Glimpse.of(search.winner) if search.winner else None,
            None if seconds is None else round(seconds),
        )


def is_starting(path: Path) -> bool:
    """A new search holds its folder while it encodes its images, and only then writes anything there."""
    return is_in_use(path) and not SearchFolder.latest(path).manifest()


def validation_metric(search: StoredSearch) -> str:
    return search.settings.objective if search.validates_new else "balanced"


def latest_objective(run: Record) -> float | None:
    if run.outcome:
        return round(run.outcome.objective, 2)
    return next((round(point.objective, 2) for point in reversed(run.curve) if point.objective is not None), None)
