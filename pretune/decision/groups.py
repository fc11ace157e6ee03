"""Runs, grouped by configuration: which lead, what their reruns establish, and each group's figures over its seeds.

The runs alone say what is confirmed: no setting puts finished ones aside.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from statistics import fmean, stdev
from typing import Literal, NamedTuple

from pretune.config.settings import Settings
from pretune.config.space import Space
from pretune.data.draw import Shots
from pretune.decision.budget import Arm, arm_of
from pretune.decision.cells import Cell, by_identity, identity_of
from pretune.parts.core.parameter import Configuration, Params
from pretune.results import Result, Rounded, exact, harmonic_mean, mean_accuracy
from pretune.store.run import Run, arm_name, ended_trials, fitted, ranked, subject

_FEWEST_SEEDS = 2

GroupKind = Literal["trial", "defaults", "zeroshot", "probe", "ensemble"]


def leaders_of(runs: list[Run], settings: Settings, space: Space) -> list[Run]:
    """Return the best few that really differ, or with an equal budget each arm's best. The best comes first."""
    trials = ranked(runs)
    if settings.equal_budget:
        best: dict[Arm, Run] = {}
        for trial in trials:
            best.setdefault(arm_of(trial, settings), trial)
        return [*best.values()]
    if not settings.distinct_leaders:
        return trials[: settings.confirm_top]
    return _unlike(trials, space, settings.confirm_top)


def members_of(runs: list[Run], settings: Settings, space: Space) -> list[Run]:
    """Return the best few trials that really differ, of those on the best one's backbone. The best comes first.

    A portfolio's keep their places. The sampler's are alike, and would otherwise crowd them out by luck.
    """
    trials = ranked(runs) if settings.members > 1 else []
    eligible = [trial for trial in trials if trial.params.get("backbone") == trials[0].params.get("backbone")]
    eligible.sort(key=lambda trial: not (trial.proposer == "enqueue" and settings.is_of_portfolio(trial.params)))
    return ranked(_unlike(eligible, space, settings.members))


def _unlike(ranking: list[Run], space: Space, count: int) -> list[Run]:
    found: list[Run] = []
    for run in ranking:
        if len(found) == count:
            break
        if not any(space.are_alike(run.params, better.params) for better in found):
            found.append(run)
    return found


class Lost(NamedTuple):
    """The runs whose records are damaged."""

    trials: Collection[int]
    reruns: int


def confirmation_runs(runs: list[Run], lost_trials: Collection[int] = ()) -> list[Run]:
    """Return them in the order in which they were planned, less those of a trial that was deleted or replaced."""
    trials = {trial.number: trial.params for trial in ranked(runs)}
    reruns = sorted((run for run in runs if run.role == "confirmation"), key=lambda run: run.number)
    return [
        run for run in reruns if run.source is None or run.source in lost_trials or run.params == trials.get(run.source)
    ]


def seeds_begun(runs: list[Run]) -> int:
    return len({run.draw for run in confirmation_runs(runs)})


def is_among(trial: Run, runs: list[Run]) -> bool:
    """Tell whether any of the runs confirms a trial. One that equals the defaults is confirmed by theirs."""
    return any(run.params == trial.params for run in runs)


def finished_confirmation(every: list[Run], leaders: list[Run], lost: Lost) -> list[list[Run]]:
    """Return each configuration's runs, as of the latest point at which all had ended on the same seeds.

    So more seeds or new leaders count once they are through, and until then the earlier result stands. Reruns that are
    `lost` are not waited for, and those of a lost trial still count.
    """
    runs, trials = confirmation_runs(every, lost.trials), ranked(every)
    while runs:
        groups = _on_every_seed(runs, leaders, lost.reruns)
        if groups and (lost.trials or any(is_among(trial, group[:1]) for trial in trials for group in groups)):
            return groups
        runs.pop()
    return []


def _on_every_seed(runs: list[Run], leaders: list[Run], lost: int) -> list[list[Run]]:
    """Return the configurations that have all the seeds of these runs, or none if the others are still owed some."""
    seeds = {run.draw for run in runs}
    if len(seeds) < _FEWEST_SEEDS or any(run.state == "running" for run in runs):
        return []
    groups = defaultdict(list)
    for run in runs:
        groups[run.source, run.params["method"]].append(run)
    # A trial that no longer leads holds nothing up.
    needed = {None, *(leader.number for leader in leaders)}
    if sum(len(seeds) - len(group) for (source, _), group in groups.items() if source in needed) > lost:
        return []
    return [group for group in groups.values() if len(group) >= len(seeds) - lost]


@dataclass(frozen=True)
class RunGroup:
    """The runs of one configuration, which are ranked and compared as one."""

    ended: list[Run]
    """One for each seed, the failed ones included."""
    title: str | None = None
    """The name of its row, or with an equal budget that of the arm whose best it is."""

    @property
    def runs(self) -> list[Run]:
        return [run for run in self.ended if run.state == "complete"]

    @property
    def params(self) -> Params:
        return self.ended[0].params

    @property
    def name(self) -> str:
        return self.title or subject(self.ended[0])

    @property
    def trial(self) -> int | None:
        first = self.ended[0]
        return first.number if first.role == "trial" else first.source

    @property
    def kind(self) -> GroupKind:
        if self.trial is not None:
            return "trial"
        if (role := self.ended[0].role) in ("probe", "ensemble"):
            return "probe" if role == "probe" else "ensemble"
        return "zeroshot" if self.params["method"] == "zeroshot" else "defaults"

    @property
    def rank(self) -> tuple[int, float]:
        """The highest is best. Diverging on some seed is worse than any score."""
        objectives = [run.result.objective for run in self.runs if run.result]
        return len(objectives) - len(self.ended), fmean(objectives or [0])


def grid_cells(settings: Settings, runs: list[Run]) -> list[RunGroup]:
    """Return each configuration at each number of shots, in the grid's order, and then what was not searched."""
    cells = _grouped(ended_trials(runs), lambda trial: (trial.shots, Configuration.of(trial.params)))
    return [*cells, *_unsearched(runs, {draw.seed for draw in settings.draws})]


def row_cells(cells: list[Cell], runs: list[Run], datasets: list[str]) -> list[RunGroup]:
    """Return each row at each number of shots, once some seed of it has ended. Equal rows have the same runs."""
    trials, groups = by_identity(ended_trials(runs), datasets), dict[tuple[Shots, str], list[Run]]()
    for cell in cells:
        own = groups.setdefault((cell.draw.shots, cell.row.name), [])
        if cell.is_whole and (run := trials.get(identity_of(cell.run, datasets))):
            own.append(run)
    return [RunGroup(own, name) for (_, name), own in groups.items() if own]


def on_equal_seeds(runs: list[Run], is_in_space: Callable[[Run], bool]) -> list[Run]:
    """Leave out the seeds that an unfinished grid has run for only some of its cells, unless all else has failed."""
    ended = Counter(run.draw for run in ended_trials(runs) if is_in_space(run))
    most = max(ended.values(), default=0)
    kept = [run for run in runs if run.role != "trial" or ended[run.draw] == most]
    return kept if ranked(kept) else runs


def confirmed(runs: list[Run], leaders: list[Run], lost: Lost) -> list[RunGroup]:
    """Return all that has been rerun on fresh seeds, which is nothing until a confirmation has finished."""
    groups = finished_confirmation(runs, leaders, lost)
    if not groups:
        return []
    return [*map(RunGroup, groups), *_unsearched(runs, {run.draw for run in groups[0]})]


def unconfirmed(settings: Settings, runs: list[Run], trials: list[Run]) -> list[RunGroup]:
    """Return the chosen trials and the baselines, each on the search's own seed."""
    chosen = [RunGroup([fitted(trial, runs) or trial]) for trial in trials]
    defaults = [each for each in _baselines(runs) if each.kind == "defaults"]
    return [*chosen, *defaults, *_unsearched(runs, {settings.draws[0].seed})]


def titled(groups: list[RunGroup], settings: Settings) -> list[RunGroup]:
    """Name the first configuration of each arm after that arm."""
    found: list[RunGroup] = []
    for group in groups:
        arm = arm_of(group.ended[0], settings) if group.kind == "trial" else None
        title = None if arm is None else arm_name(settings.equal_budget or "", arm)
        found.append(group if any(each.title == title for each in found) else replace(group, title=title))
    return found


def one_for_each_arm(groups: list[RunGroup], leaders: list[Run], settings: Settings) -> list[RunGroup]:
    """Return a `titled` group for each arm, and then what was not searched. An arm's former leaders are left out.

    A best trial that equals the defaults is confirmed by their reruns, so those then stand for its arm too.
    """
    named = {each.title: each for each in groups if each.title}
    unsearched = [each for each in groups if each.kind != "trial"]
    for leader, group in product(leaders, unsearched):
        arm = arm_of(leader, settings)
        if arm is not None and group.kind == "defaults" and group.params == leader.params:
            title = arm_name(settings.equal_budget or "", arm)
            named.setdefault(title, replace(group, title=title))
    return [*named.values(), *unsearched]


def _unsearched(runs: list[Run], seeds: Collection[int | None]) -> list[RunGroup]:
    """Zero-shot depends on no seed, and the test images on no draw, so its one run serves for all."""
    zero_shot = [each for each in _baselines(runs) if each.kind == "zeroshot"]
    probes = (each for each in runs if each.role == "probe" and each.draw in seeds)
    return [*zero_shot, *_grouped(probes, lambda probe: probe.shots)]


def _baselines(runs: list[Run]) -> list[RunGroup]:
    return _grouped((each for each in runs if each.role == "baseline"), lambda baseline: baseline.number)


def _grouped(runs: Iterable[Run], key: Callable[[Run], Hashable]) -> list[RunGroup]:
    groups = defaultdict(list)
    for run in runs:
        if run.state != "running":
            groups[key(run)].append(run)
    return [*map(RunGroup, groups.values())]


@dataclass(frozen=True)
class Spread:
    """A score's mean and standard deviation over seeds."""

    mean: float
    """The mean over the seeds."""
    sd: float | None
    """The sample standard deviation, which is `null` for one seed."""


@dataclass(frozen=True)
class Figures:
    """A configuration's test scores over its seeds."""

    base: Spread | None
    """The accuracy on the base classes. Without new classes, it is the accuracy on all."""
    new: Spread | None
    """The accuracy on the new classes."""
    h: Spread | None
    """The mean and spread of each seed's own H."""
    h_of_means: float | None
    """The H of the mean Base and the mean New, which is what papers print for a data set."""
    balanced: Spread | None
    """The balanced accuracy, if there are no new classes."""
    all: Spread | None
    """The accuracy with all the class names competing."""


@dataclass(frozen=True)
class GroupSummary:
    """One configuration's results over its seeds."""

    name: str
    """What the tables call it."""
    kind: GroupKind
    """One of `trial`, `defaults`, `zeroshot`, `probe` and `ensemble`."""
    trial: int | None
    """The number of the trial that it comes from, if any."""
    params: Params
    """The value of every parameter that applies."""
    shots: Shots | None
    """The most training images that it drew from each class. It is `null` for zero-shot."""
    runs: int
    """The number of its runs that completed."""
    failed: int
    """The number of its runs that failed."""
    val: Spread | None
    """The validation score that it was ranked by."""
    test: Figures
    """Its test scores. With several data sets, each seed counts with its mean over them."""
    datasets: dict[str, Figures]
    """With several data sets, the test scores on each, by name. Otherwise it is empty."""
    mean_of_hs: float | None
    """The mean of the data sets' `h_of_means`. Some papers average so, and others as `test.h_of_means` does."""


def summary_of(group: RunGroup) -> GroupSummary:
    runs = group.runs
    results = [run.result for run in runs if run.result]
    names = runs[0].datasets if runs else {}
    datasets = {name: _on_one_dataset([run.datasets[name] for run in runs]) for name in names}
    return GroupSummary(
        group.name,
        group.kind,
        group.trial,
        group.params,
        None if group.kind == "zeroshot" else group.ended[0].shots,
        len(runs),
        len(group.ended) - len(runs),
        spread([result.validated for result in results]),
        figures_of(results) if datasets else _on_one_dataset(results),
        datasets,
        mean_accuracy([each.h_of_means for each in datasets.values()]),
    )


def figures_of(results: Sequence[Result]) -> Figures:
    base, new, h = (spread([getattr(result.test, part) for result in results]) for part in ("base", "new", "h"))
    balanced = spread([result.balanced.test for result in results if result.balanced])
    h_of_means = Rounded(harmonic_mean(exact(base.mean), exact(new.mean))) if base and new else None
    among_all = [result.test.all for result in results]
    # If some runs lack it, a mean over the others would not compare.
    return Figures(base, new, h, h_of_means, balanced, None if None in among_all else spread(among_all))


def _on_one_dataset(results: Sequence[Result]) -> Figures:
    """One run has one H. Working it out again from its rounded halves could give another."""
    figures = figures_of(results)
    return replace(figures, h_of_means=results[0].test.h) if len(results) == 1 else figures


def spread(values: Sequence[float | None]) -> Spread | None:
    present = [exact(value) for value in values if value is not None]
    if not present:
        return None
    sd = Rounded(stdev(present)) if len(present) > 1 else None
    return Spread(Rounded(fmean(present)), sd)
