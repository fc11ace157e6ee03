"""A run, and what it is called. The study, ASHA's rungs and MLflow's runs can all be rebuilt from these."""

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from statistics import fmean
from typing import Literal, get_args

from pretune.data.draw import Draw, Shots
from pretune.data.validation import VALIDATIONS
from pretune.kinds import Value, spell
from pretune.migrate import FORMAT_VERSION
from pretune.parts.core.parameter import Params
from pretune.results import EpochScore, Failure, FullResult, Result, mean_result

PROBE: Params = {"method": "linear_probe"}
ENSEMBLE: Params = {"method": "ensemble"}
MEMBER = "member/"
OWN_TEMPLATE = "each data set's own"

Role = Literal["baseline", "probe", "candidate", "trial", "refit", "confirmation", "ensemble", "train"]
SEARCH_ROLES: list[Role] = [role for role in get_args(Role) if role != "train"]
Proposer = Literal["random", "tpe", "enqueue"]
State = Literal["running", "complete", "pruned", "failed"]


@dataclass
class Run:
    """One configuration, trained with one seed. One that is still `running` when a search starts was interrupted."""

    role: Role
    number: int
    params: Params
    """The value of every parameter that applies."""
    seed: int
    proposer: Proposer | None = None
    state: State = "running"
    started: float = 0.0
    ended: float = 0.0
    curve: list[EpochScore] = field(default_factory=list)
    results: dict[str, Result] = field(default_factory=dict)
    """By data set, once it has ended well."""
    error: str | None = None
    failure: Failure | None = None
    shots: Shots = "all"
    draw: int = 0
    """The seed of its draw of shots."""
    sources: list[tuple[Role, int]] = field(default_factory=list)
    """The keys of the runs that it is made from, such as the trial that it confirms, or its members."""
    basis: dict[str, str] = field(default_factory=dict)
    """Those of `Manifest.facts` that it depends on. It counts only while they hold."""
    seconds: float = field(default=0.0, compare=False)
    """Its own training time, with its part of any shared pass. It is 0 if it was not timed."""
    elapsed: float = field(default=0.0, compare=False)
    """For how many seconds the search had run, over all its starts, when this run last began or ended."""
    space: int = 1
    """The version of the space under which it first started."""
    is_retrained: bool = False
    """Whether it had won, and lost its prompt. No rung stops it the second time."""
    row: str | None = None
    """The name of the row that it is a cell or a candidate of."""
    by_data: dict[str, Params] = field(default_factory=dict)
    """Its configuration on each data set, if that is not `params` on all of them."""
    arm: str | None = None
    """Of a candidate, the search that proposed it."""
    turn: int = 0
    """Its place in that search."""
    only: str | None = None
    """The one data set that this search is for, if it is not for all."""
    skips_folds: bool = False
    """Whether it does without any folds of the classes, since they would choose nothing."""
    taken: list[str] = field(default_factory=list)
    """The data sets whose results come from equal runs, and which it does not train on."""
    format_version: int = FORMAT_VERSION

    @property
    def key(self) -> tuple[Role, int]:
        return self.role, self.number

    @property
    def is_trained(self) -> bool:
        """Whether its `params` are a configuration of parts."""
        return self.role not in ("probe", "ensemble")

    @property
    def averages_seeds(self) -> bool:
        """Whether it is an ensemble of one configuration's reruns."""
        return self.role == "ensemble" and self.sources[0][0] == "confirmation"

    @property
    def drawn(self) -> Draw:
        return Draw(self.shots, self.draw)

    def params_on(self, dataset: str) -> Params:
        return self.by_data.get(dataset, self.params)

    @property
    def configurations(self) -> list[Params]:
        return [*self.by_data.values()] or [self.params]

    @property
    def length(self) -> int:
        """The epochs that it is to run."""
        return max(int(params.get("epochs", 0)) for params in self.configurations)

    @property
    def source(self) -> int | None:
        """The number of the trial that it is made from, if that is its only source."""
        match self.sources:
            case [("trial", number)]:
                return number
        return None

    @property
    def result(self) -> Result | None:
        """Its mean over the data sets."""
        return mean_result([*self.results.values()]) if self.datasets else next(iter(self.results.values()), None)

    @property
    def datasets(self) -> dict[str, Result]:
        """Its `results` if there are several, each of which then has a folder and a row of its own."""
        return self.results if len(self.results) > 1 else {}

    @property
    def epochs(self) -> int:
        return self.curve[-1].epoch if self.curve else 0

    @property
    def precision(self) -> str | None:
        """That of its scores, if it has any and they name it."""
        return next((result.provenance.precision for result in self.results.values()), None)

    @property
    def is_ruled_out(self) -> bool:
        """Whether it failed only in that it was above `max_gflops`."""
        return self.failure == "too_costly"

    @property
    def folds_only(self) -> bool:
        """Whether it trained only on folds of the base classes, and so has no test scores. A grid's cells have both."""
        validations = (VALIDATIONS[result.provenance.select_on] for result in self.results.values())
        return self.proposer is not None and any(each.needs_refit for each in validations)

    def add(self, point: EpochScore) -> None:
        """A worker that cannot read its checkpoint starts over, and its points replace the earlier ones."""
        self.curve = [*(each for each in self.curve if each.epoch < point.epoch), point]

    def end(self, state: State, results: Mapping[str, FullResult]) -> None:
        self.state, self.ended = state, time.time()
        self.results = {name: result.summary for name, result in results.items()}


def member_basis(members: Iterable[Run]) -> dict[str, str]:
    """Return what an ensemble depends on in its members. One that is trained again ends at another time."""
    return {f"{MEMBER}{run.role}/{run.number}": repr(run.ended) for run in members}


def ended_trials(runs: Iterable[Run]) -> list[Run]:
    return [run for run in runs if run.role == "trial" and run.state != "running"]


def ranked(runs: Iterable[Run], role: Role = "trial") -> list[Run]:
    """Return the complete trials, the best on validation images first. A pruned trial is never among them."""
    complete = (run for run in runs if (run.role, run.state) == (role, "complete") and run.results)
    return sorted(complete, key=lambda run: (-fmean(each.objective for each in run.results.values()), run.number))


def fitted(trial: Run, runs: Iterable[Run]) -> Run | None:
    """Return the run that trained a trial's configuration on all the base classes: itself, or any refit of it."""
    if not trial.folds_only:
        return trial
    refits = (each for each in runs if (each.role, each.source, each.state) == ("refit", trial.number, "complete"))
    return next((refit for refit in refits if refit.params == trial.params), None)


def subject(run: Run) -> str:
    """Name the configuration that this is a run of."""
    if run.role == "probe":
        return "linear probe"
    if run.role == "ensemble":
        return f"ensemble of {len(run.sources)} {'seeds' if run.averages_seeds else 'trials'}"
    if run.row:
        return f"candidate {run.number} for {run.row}" if run.role == "candidate" else run.row
    if run.role == "trial" or run.source is not None:
        return f"trial {run.number if run.role == 'trial' else run.source}"
    if run.params["method"] == "zeroshot":
        return f"zero-shot {settings_text(run.params, ())}"
    return str(run.params["method"]) + ("" if run.role == "train" else " defaults")


def arm_name(parameter: str, value: Value) -> str:
    """Name one of the values that get an equal budget, as a row of a table."""
    return spell(value) if parameter == "method" else f"{parameter}={brief(value)}"


def label(run: Run) -> str:
    """Name a run briefly. Its settings say more."""
    if run.role in ("confirmation", "probe"):
        return f"{subject(run)}, seed {run.seed}"
    if run.role == "refit":
        return f"refit of {subject(run)}"
    is_zero_shot = run.role not in ("trial", "candidate") and run.params["method"] == "zeroshot"
    return "zero-shot" if is_zero_shot else subject(run)


def settings_text(params: Params, names: Iterable[str]) -> str:
    """Return the named parameters that apply, briefly. Zero-shot is known by its template."""
    if params["method"] == ENSEMBLE["method"]:
        return ""
    if params["method"] == "zeroshot":
        template = f"'{params['template']}'" if params["template"] else f"({OWN_TEMPLATE} template)"
        others = (f"{name}={brief(params[name])}" for name in ("description_weight", "backbone") if params.get(name))
        return " ".join([template, *others])
    return " ".join(f"{name}={brief(params[name])}" for name in names if params.get(name) is not None)


def brief(value: Value) -> str:
    if isinstance(value, float):
        return f"{value:.3g}"
    return f"'{value}'" if isinstance(value, str) and " " in value else spell(value)
