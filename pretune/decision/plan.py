"""Which runs a search still owes. Searching, `status`, the forecast and every "unfinished" read this one answer."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, takewhile

from pretune.config.rows import search_draws
from pretune.data.draw import Draw
from pretune.decision.budget import Budget
from pretune.decision.cells import by_arm, identity_of
from pretune.decision.groups import confirmation_runs
from pretune.decision.search import Search
from pretune.features.needs import Variant
from pretune.parts.core.parameter import Params
from pretune.store.run import ENSEMBLE, PROBE, Role, Run, ended_trials, ranked


@dataclass(frozen=True)
class Stage:
    """Runs that can train side by side, once those of the earlier stages have ended."""

    name: str
    runs: list[Run]
    """Those that are known. They may change while an earlier stage is owed, as the leaders do."""
    draws: list[Draw]
    """Those whose images must be encoded first."""
    role: Role = "trial"
    open: int = 0
    """How many more runs of that role it has, whose configurations depend on results that are not there yet."""
    proposes: bool = False
    """Whether the sampler gives it trials."""
    is_untrained: bool = False
    """Whether it ends at the first run that has epochs."""
    needs_workers: bool = True
    """If not, it is too little work to start Ray for."""
    title: str | None = None
    """What the user is told when it begins."""

    @property
    def counts(self) -> Counter[Role]:
        return Counter(run.role for run in self.runs) + Counter({self.role: self.open})


def owed(search: Search) -> list[Stage]:
    """Return the missing runs in order. That takes no data, no model, no plugin and no clock."""
    of_a_search = (_untrained, _trials, _zero_shot_rivals, _refits, _confirmations, _ensembles)
    rules = (_candidates, _rows) if search.manifest.rows else of_a_search if search.is_a_search else (_training,)
    numbering = _Numbering(search)
    stages = [replace(stage, runs=numbering.missing(stage.runs)) for rule in rules if (stage := rule(search))]
    may_propose = _unproposed(search) > 0
    stages = [stage for stage in stages if stage.counts or (stage.proposes and may_propose)]
    if len(stages) == 1 and stages[0].role == "ensemble":  # to which no other run can now bring members
        return [replace(stages[0], open=0)] if stages[0].runs else []
    return stages


def runs_left(search: Search) -> Counter[Role]:
    """Count the runs that have not ended, those that are running included."""
    return sum((stage.counts for stage in owed(search)), Counter())


def what_is_lacking(search: Search) -> str | None:
    """Say how a search is unfinished, if it is."""
    left, verdict, seeds = runs_left(search), search.verdict, search.settings.confirm_seeds
    if left["candidate"]:
        return f"its rows' searches have {left['candidate']:,} candidates left"
    if left["trial"]:
        ended = len(ended_trials(search.runs))
        return f"{ended:,} of its {ended + left['trial']:,} trials have ended"
    if left["confirmation"] and verdict:
        if verdict.confirmed and not verdict.unconfirmed_leaders and len(search.confirmed[0].ended) < seeds:
            return f"its leaders are confirmed on {len(search.confirmed[0].ended)} of {seeds} seeds"
        return "its leaders are not yet confirmed"
    if left["refit"]:
        return "its best trial is not yet refitted"
    if left["ensemble"]:
        return "its ensemble is not yet made"
    return "some of its runs have not ended" if left else None


def planned_trials(search: Search) -> int:
    """Return how many there will be in the end. Only a search that has run its plugins can count its space."""
    if search.manifest.rows:
        return len(search.cells)
    if not search.settings.is_grid:
        return Budget(search.settings, search.space, search.runs).planned()
    missing = _Numbering(search).missing(_cells(search))
    return len({run.number for run in (*search.runs, *missing) if run.role == "trial"})


def _training(search: Search) -> Stage:
    [params], [draw] = search.manifest.cells, search.settings.draws
    return Stage("training", [replace(_run("train", params, draw), seed=search.settings.seed_to_train_with)], [draw])


def _candidates(search: Search) -> Stage:
    candidates = by_arm(search.runs)
    running = [run for runs in candidates.values() for run in runs if run.state == "running"]
    unproposed = sum(each.size - len(candidates[each.arm]) for each in search.manifest.searches)
    draws, title = search_draws(search.settings), "Searching the rows"
    return Stage("candidates", running, draws, "candidate", unproposed, proposes=True, title=title)


def _rows(search: Search) -> Stage:
    """A row whose candidates have all failed has no cells."""
    runs = [cell.run for cell in search.cells if cell.is_whole and not cell.open]
    return Stage("trials", runs, search.settings.draws, open=sum(bool(cell.open) for cell in search.cells))


def _untrained(search: Search) -> Stage | None:
    """A classifier's runs without epochs come first, so that one is ready to use before Ray has started."""
    settings = search.settings
    if not settings.validation.makes_classifier:
        return None
    runs = [*takewhile(lambda run: "epochs" not in run.params, _opening(search))]
    proposes = not settings.is_grid
    return Stage("untrained", runs, settings.draws, proposes=proposes, is_untrained=True, needs_workers=False)


def _trials(search: Search) -> Stage:
    draws, proposes = search.settings.draws, not search.settings.is_grid
    runs = [*_probes(search, draws), *_opening(search)]
    if search.is_settled:
        return Stage("trials", runs, draws, needs_workers=False)
    return Stage("trials", runs, draws, open=_unproposed(search), proposes=proposes)


def _zero_shot_rivals(search: Search) -> Stage | None:
    """Zero-shot runs on each backbone that has a complete trial, whose images are therefore encoded."""
    if "backbone" not in search.space.searched:
        return None
    listed = search.definition.backbones if _trials_left(search) else []
    variants = {name: {"backbone": name} for name in listed}
    variants |= {trial.params["backbone"]: Variant.of(trial.params).as_params() for trial in ranked(search.runs)}
    zero_shot, draws = (
        [each for each in search.manifest.baselines if each["method"] == "zeroshot"],
        search.settings.draws,
    )
    runs = [_run("baseline", params | variant, draws[0]) for variant in variants.values() for params in zero_shot]
    return Stage("rivals", runs, draws[:1], needs_workers=False)


def _refits(search: Search) -> Stage | None:
    settings = search.settings
    if not settings.validation.needs_refit or settings.is_grid:
        return None
    wanted = _places(search) if settings.equal_budget and not settings.confirm else 1
    numbers: set[int | None] = {leader.number for leader in search.leaders[:wanted]}
    numbers |= {run.number for run in search.members}
    unfound = max(0, min(max(wanted, settings.members) - len(numbers), _trials_left(search)))
    # A refit that was interrupted is finished, even if its trial no longer leads.
    numbers |= {run.source for run in search.runs if (run.role, run.state) == ("refit", "running")}
    trials = [trial for trial in ranked(search.runs) if trial.number in numbers]
    runs = [replace(_run("refit", trial.params, trial.drawn, trial), seed=trial.seed) for trial in trials]
    title = "Refitting the best trial"
    return Stage("refits", runs, settings.draws[:1], "refit", unfound, needs_workers=False, title=title)


def _confirmations(search: Search) -> Stage | None:
    draws, defaults, trials = search.settings.fresh_draws, search.manifest.defaults, ranked(search.runs)
    if not (draws and (trials or _trials_left(search))):
        return None
    # A trial that was rerun once stays in the contest, and so gets any further seeds too.
    entered = {run.source for run in confirmation_runs(search.runs)} | {leader.number for leader in search.leaders}
    entrants = [trial for trial in trials if trial.number in entered and trial.params not in defaults]
    runs = _probes(search, draws)
    for draw in draws:
        runs += [_run("confirmation", params, draw) for params in defaults]
        runs += [_run("confirmation", trial.params, draw, trial) for trial in entrants]
    unfound = max(0, min(_places(search) - len(search.leaders), _trials_left(search)))
    encoded = [search.settings.draws[0], *draws]
    return Stage("confirmations", runs, encoded, "confirmation", unfound * len(draws), title="Confirming the leaders")


def _ensembles(search: Search) -> Stage:
    """They are scored on the search's own draw, whichever their members had."""
    settings, draw = search.settings, search.settings.draws[0]
    runs = [_run("ensemble", ENSEMBLE | _backbone_of(members[0]), draw, *members) for members in search.to_average]
    wanted = (settings.members > 1) + (settings.confirm and settings.averages_reruns)
    unfound = max(0, wanted - len(runs))
    return Stage("ensembles", runs, [draw], "ensemble", unfound, needs_workers=False, title="Averaging the best runs")


def _backbone_of(run: Run) -> Params:
    return {name: value for name, value in run.params.items() if name == "backbone"}


def _opening(search: Search) -> list[Run]:
    """Return the baselines, a grid's cells, and whatever was interrupted, under any version of the space.

    Baselines have the search's own seed, so `pretune train` repeats them.
    """
    settings = search.settings
    baselines = [_run("baseline", params, settings.draws[0]) for params in search.manifest.baselines]
    has_no_limit = settings.equal_budget or settings.time or settings.is_grid

    replaced = sum(run.role == "trial" for run in search.outdated)

    def goes_on(run: Run) -> bool:
        is_wanted = has_no_limit or run.number < settings.trials + replaced or run.is_retrained
        return run.state == "running" and (run.role == "baseline" or (run.role == "trial" and bool(is_wanted)))

    return [*baselines, *_cells(search), *filter(goes_on, search.runs)]


def _cells(search: Search) -> list[Run]:
    return [_run("trial", params, draw) for draw in search.settings.draws for params in search.manifest.cells]


def _probes(search: Search, draws: list[Draw]) -> list[Run]:
    return [_run("probe", PROBE, draw) for draw in draws] if search.on_all_classes else []


def _places(search: Search) -> int:
    """Return how many leaders there will be."""
    settings = search.settings
    return len(Budget(settings, search.space).spaces) if settings.equal_budget else settings.confirm_top


def _trials_left(search: Search) -> int:
    return max(0, search.planned - len(ended_trials(search.runs)))


def _unproposed(search: Search) -> int:
    """Count the trials whose configurations are not known yet. All of a grid's are."""
    if search.manifest.cells or search.manifest.rows:
        return 0
    return max(0, search.planned - sum(run.role == "trial" for run in search.runs))


def _run(role: Role, params: Params, draw: Draw, *sources: Run) -> Run:
    """Return one that is wanted, and has no number yet."""
    return Run(role, -1, params, draw.seed, shots=draw.shots, draw=draw.seed, sources=[each.key for each in sources])


class _Numbering:
    """Tells which wanted runs are missing, and gives each the lowest free number of its role.

    Numbers decide seeds and MLflow's runs, so a run gets the same one however often the search was interrupted.
    """

    def __init__(self, search: Search) -> None:
        self._runs, self._given = search.runs, set[Hashable]()
        self._identity = partial(identity_of, datasets=search.manifest.datasets)
        self._taken = {run.key for run in (*search.runs, *search.outdated)}
        self._numbers = defaultdict[Role, Iterator[int]](count)
        self._stored: dict[Role, dict[Hashable, Run]] = {}

    def missing(self, wanted: list[Run]) -> list[Run]:
        """Leave out those that have ended, or that an earlier call has returned. One that has begun stands as it is."""
        runs = []
        for run in wanted:
            stored = run if run.number >= 0 else self._stored_as(run)
            identity = stored.key if stored else self._identity(run)
            if identity not in self._given and (stored is None or stored.state == "running"):
                self._given.add(identity)
                runs.append(stored or replace(run, number=self._free_number(run.role)))
        return runs

    def _stored_as(self, wanted: Run) -> Run | None:
        if wanted.role not in self._stored:
            self._stored[wanted.role] = {self._identity(run): run for run in self._runs if run.role == wanted.role}
        return self._stored[wanted.role].get(self._identity(wanted))

    def _free_number(self, role: Role) -> int:
        return next(number for number in self._numbers[role] if (role, number) not in self._taken)
