"""Runs, grouped by the configuration that they are runs of."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Literal

from pretune.config.settings import Settings
from pretune.config.space import Space
from pretune.parts.core.parameter import Params
from pretune.runs.budget import arm_of
from pretune.runs.decision.confirmation import finished_confirmation
from pretune.runs.naming import arm_name, subject
from pretune.runs.records import Record, ended_trials, fitted, ranked

GroupKind = Literal["trial", "defaults", "zeroshot", "probe"]


@dataclass(frozen=True)
class RunGroup:
    """The runs of one configuration, which are ranked and compared as one."""

    ended: list[Record]
    """One for each seed, the failed ones included."""
    title: str | None = None
    """With an equal budget, that of the arm whose best it is."""

    @property
    def runs(self) -> list[Record]:
        return [record for record in self.ended if record.state == "complete"]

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
        if self.ended[0].role == "probe":
            return "probe"
        return "zeroshot" if self.params["method"] == "zeroshot" else "defaults"

    @property
    def rank(self) -> tuple[int, float]:
        """The highest is best. Diverging on some seed is worse than any score."""
        objectives = [run.outcome.objective for run in self.runs if run.outcome]
        return len(objectives), fmean(objectives or [0])


def grid_cells(settings: Settings, space: Space, records: list[Record]) -> list[RunGroup]:
    """Return each configuration at each number of shots, in the grid's order, and then what was not searched."""

    def cell(trial: Record) -> Hashable:
        # The identity is the same in every release. It lacks a plugin's parameters, unless that plugin is loaded.
        return trial.shots, space.run_identity(trial.params), *(trial.params.get(name) for name in space.searched)

    cells = _grouped(ended_trials(records), cell)
    return [*cells, *_unsearched(records, {draw.seed for draw in settings.draws})]


def on_equal_seeds(records: list[Record], is_in_space: Callable[[Record], bool]) -> list[Record]:
    """Leave out the seeds that an unfinished grid has run for only some of its cells, unless all else has failed."""
    ended = Counter(record.draw for record in ended_trials(records) if is_in_space(record))
    most = max(ended.values(), default=0)
    kept = [record for record in records if record.role != "trial" or ended[record.draw] == most]
    return kept if ranked(kept) else records


def confirmed(records: list[Record], leaders: list[Record]) -> list[RunGroup]:
    """Return all that has been rerun on fresh seeds, which is nothing until a confirmation has finished."""
    groups = finished_confirmation(records, leaders)
    if not groups:
        return []
    return [*map(RunGroup, groups), *_unsearched(records, {run.draw for run in groups[0]})]


def unconfirmed(settings: Settings, records: list[Record], trials: list[Record]) -> list[RunGroup]:
    """Return the chosen trials and the baselines, each on the search's own seed."""
    chosen = [RunGroup([fitted(trial, records) or trial]) for trial in trials]
    defaults = [each for each in _baselines(records) if each.kind == "defaults"]
    return [*chosen, *defaults, *_unsearched(records, {settings.draws[0].seed})]


def titled(groups: list[RunGroup], settings: Settings) -> list[RunGroup]:
    """Name the first configuration of each arm after that arm."""
    found: list[RunGroup] = []
    for group in groups:
        arm = arm_of(group.ended[0], settings) if group.kind == "trial" else None
        title = None if arm is None else arm_name(settings.equal_budget or "", arm)
        found.append(group if any(each.title == title for each in found) else replace(group, title=title))
    return found


def _unsearched(records: list[Record], seeds: Collection[int | None]) -> list[RunGroup]:
    """Zero-shot depends on no seed, and the test images on no draw, so its one run serves for all."""
    zero_shot = [each for each in _baselines(records) if each.kind == "zeroshot"]
    probes = (each for each in records if each.role == "probe" and each.draw in seeds)
    return [*zero_shot, *_grouped(probes, lambda probe: probe.shots)]


def _baselines(records: list[Record]) -> list[RunGroup]:
    return _grouped((each for each in records if each.role == "baseline"), lambda baseline: baseline.number)


def _grouped(records: Iterable[Record], key: Callable[[Record], Hashable]) -> list[RunGroup]:
    groups = defaultdict(list)
    for record in records:
        if record.state != "running":
            groups[key(record)].append(record)
    return [*map(RunGroup, groups.values())]
