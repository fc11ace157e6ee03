"""A search as a paper's table: its lines against its data sets, and how surely one line differs from each other one."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Self, cast

from pretune.config.rows import AVERAGE, TableRow, names_of, values_in
from pretune.data.draw import Shots
from pretune.decision.comparison import Comparison, compare
from pretune.decision.groups import Figures, GroupSummary, RunGroup, summary_of
from pretune.decision.search import Search
from pretune.decision.verdict import Metric, paired, pairs_of
from pretune.errors import InputError, suggest
from pretune.kinds import spell
from pretune.parts.core.parameter import Configuration, Params
from pretune.parts.core.registry import BUILT_IN
from pretune.parts.presets import title_of
from pretune.results import Result, Score, exact
from pretune.store.run import Run, brief

_SWITCHES = {part.key() for part in BUILT_IN.parts}


@dataclass(frozen=True)
class Line:
    """One row, or one configuration, at one number of shots."""

    name: str
    group: RunGroup
    summary: GroupSummary
    figures: dict[str, Figures]
    """By column: on each data set, and with several on average."""
    published: dict[str, Score] = field(default_factory=dict)
    row: TableRow | None = None

    @property
    def shots(self) -> Shots | None:
        return self.summary.shots


@dataclass(frozen=True)
class Difference:
    """One line's score less a rival's, paired by seed and by image."""

    line: Line
    rival: Line
    seeds: int
    by_column: dict[str, Comparison]
    overall: Comparison
    """On average over the data sets. These intervals are so wide that those against all the rivals hold together."""

    @property
    def within_noise(self) -> bool:
        """One seed cannot tell two trained lines apart."""
        return self.overall.within_noise or (self.seeds < 2 and self.rival.group.params["method"] != "zeroshot")


@dataclass(frozen=True)
class Table:
    """The test scores of a search. Of the zero-shot baselines, papers give the one with the data's own template."""

    search: Search
    lines: list[Line]

    @classmethod
    def of(cls, search: Search) -> Self:
        second = [each for each in search.table_groups if each.kind == "zeroshot"][1:]
        groups = [each for each in search.table_groups if each not in second and _is_tested(each)]
        if cells := {*map(Configuration.trained_by, search.manifest.cells)}:  # less those that an edit has removed
            groups = [each for each in groups if each.kind != "trial" or Configuration.trained_by(each.params) in cells]
        if search.settings.is_grid:
            groups.sort(key=lambda each: each.kind != "zeroshot")
        varied = varied_in(search, [each.params for each in groups if each.kind == "trial"])
        names = [_name(each, search, varied) for each in groups]
        counts = Counter((name, each.ended[0].shots) for name, each in zip(names, groups, strict=True))
        names = [
            f"{name} (trial {each.trial})" if counts[name, each.ended[0].shots] > 1 else name
            for name, each in zip(names, groups, strict=True)
        ]
        return cls(search, [_line(name, each, search) for name, each in zip(names, groups, strict=True)])

    @property
    def columns(self) -> list[str]:
        return [*dict.fromkeys(column for line in self.lines for column in line.figures)]

    @property
    def average(self) -> str:
        """The column that sums the others up."""
        datasets = self.search.manifest.datasets
        return average_column(datasets) if datasets[1:] else datasets[0]

    @property
    def metric(self) -> Metric:
        return "balanced" if self.search.on_all_classes else cast(Metric, self.search.settings.objective)

    @property
    def has_several_shots(self) -> bool:
        return len({line.shots for line in self.lines} - {None}) > 1

    def named(self, name: str) -> list[Line]:
        """Return a line at each of its numbers of shots. Its name may be typed in any letter case."""
        found = [line for line in self.lines if line.name == name]
        found = found or [
            line for line in self.lines if name.casefold() in (line.name.casefold(), f"trial {line.group.trial}")
        ]
        if not found:
            names = dict.fromkeys(line.name for line in self.lines)
            advice = suggest(name, names) if names else "None has ended yet."
            raise InputError(f"{self.search.name} has no row '{name}' with results. {advice}")
        return found

    @property
    def main_name(self) -> str | None:
        """That of the line to compare by default: the winner's, or else the last, where papers put their own."""
        verdict = self.search.verdict
        best = [
            line
            for line in self.lines
            if verdict and (line.group.kind, line.group.params) == (verdict.best.kind, verdict.best.params)
        ]
        trained = [line for line in self.lines if line.group.kind == "trial"]
        return next((line.name for line in (*best, *reversed(trained))), None)

    def differences(self, name: str) -> Iterator[Difference]:
        for line in self.named(name):
            rivals = [each for each in self.lines if each is not line and each.shots in (line.shots, None)]
            for rival in rivals:
                if pairs := pairs_of(line.group, rival.group):
                    yield self._difference(line, rival, pairs, len(rivals))

    def _difference(self, line: Line, rival: Line, pairs: list[tuple[Run, Run]], rivals: int) -> Difference:
        search, metric = self.search, self.metric
        answers = {
            name: each for name, each in paired(pairs, search.folder, search.listings).items() if each.can_score(metric)
        }

        def on(datasets: list[str], among: int = 1) -> Comparison:
            sides = ([[run.results[name] for name in datasets] for run in side] for side in zip(*pairs, strict=True))
            scores = [*zip(*(_by_seed(side, metric) for side in sides), strict=True)]
            known = [answers[name] for name in datasets] if answers.keys() >= {*datasets} else []
            return compare(known, metric, scores=scores, among=among)

        datasets = search.manifest.datasets
        by_column = {name: on([name]) for name in datasets} if datasets[1:] else {}
        return Difference(line, rival, len(pairs), by_column, on(datasets, rivals))


def average_column(datasets: Sequence[str]) -> str:
    return f"{AVERAGE} of all" if AVERAGE in datasets else AVERAGE


def figure_of(figures: Figures, metric: str) -> float | None:
    """As in papers, H is that of the mean Base and the mean New."""
    if metric == "h":
        return figures.h_of_means
    spread = getattr(figures, metric)
    return spread.mean if spread else None


def _by_seed(seeds: list[list[Result]], metric: str) -> list[float]:
    """Return each seed's score over its data sets. For H, it is that seed's part in the H of the means.

    H is taken to first order around the means, at which it is exact. So a difference is that of the table's figures.
    """

    def scores(name: str) -> list[float]:
        return [fmean(exact(result.on_test(name) or 0) for result in results) for results in seeds]

    if metric != "h":
        return scores(metric)
    bases, news = scores("base"), scores("new")
    base, new = fmean(bases), fmean(news)
    return [
        2 * (new**2 * one + base**2 * other) / ((base + new) ** 2 or 1) for one, other in zip(bases, news, strict=True)
    ]


def _is_tested(group: RunGroup) -> bool:
    return any(run.result and (run.result.test.base, run.result.test.new) != (None, None) for run in group.runs)


def varied_in(search: Search, configurations: list[Params]) -> list[str]:
    """Return the parameters that the user gave, and in which the configurations that have them differ."""
    return [name for name in search.manifest.given if len({each[name] for each in configurations if name in each}) > 1]


def name_of(params: Params, varied: Sequence[str]) -> str:
    """Name a configuration as a paper would, such as `CoOp + my_adapter, context_length=8`."""
    own = [name for name in varied if params.get(name) is not None]
    switches = [
        name
        for name in own
        if isinstance(params[name], bool) and (name in _SWITCHES or name not in BUILT_IN.parameters)
    ]
    head = " + ".join([title_of(params["method"]), *(name for name in switches if params[name])])
    return ", ".join([head, *(f"{name}={brief(params[name])}" for name in own if name not in switches)])


def _name(group: RunGroup, search: Search, varied: list[str]) -> str:
    if group.title:
        return title_of(group.title) if search.settings.equal_budget == "method" else group.title
    if group.kind == "trial":
        return (
            name_of(group.params, varied)
            if search.settings.is_grid
            else f"{title_of(group.params['method'])}, {group.name}"
        )
    if group.kind in ("probe", "ensemble"):
        return group.name.capitalize()
    backbone = [name for name in ("backbone",) if name in search.space.searched]
    return name_of(group.params, backbone) + (" defaults" if group.kind == "defaults" else "")


def _line(name: str, group: RunGroup, search: Search) -> Line:
    summary, datasets = summary_of(group), search.manifest.datasets
    figures = {each: summary.datasets.get(each, summary.test) for each in datasets}
    figures |= {average_column(datasets): summary.test} if datasets[1:] else {}
    row = next((row for row in search.manifest.rows if row.name == name), None)
    return Line(name, group, summary, figures, _published(name, summary, search), row)


def _published(name: str, summary: GroupSummary, search: Search) -> dict[str, Score]:
    """Figures that name no shots are for the most."""
    values = {key: spell(value) for key, value in (summary.params | {"shots": summary.shots}).items()}
    keys = {dataset: names_of(source, dataset) - {AVERAGE} for dataset, source in search.definition.sources.items()}
    keys |= {average_column([*keys]): {AVERAGE}} if len(keys) > 1 else {}
    most = max((draw.shots for draw in search.settings.draws), key=lambda shots: math.inf if shots == "all" else shots)
    for key, by_data in (search.settings.published or {}).items():
        own = {} if key == name else values_in(key)
        wanted = {"shots": spell(summary.shots and most)} | own
        if (key == name or own) and wanted.items() <= values.items():
            return {
                column: Score(*by_data[min(found)])
                for column, names in keys.items()
                if (found := names & by_data.keys())
            }
    return {}
