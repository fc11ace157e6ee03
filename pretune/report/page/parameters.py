"""Each searched parameter: how much it matters, and how its values did.

The first is an analysis of variance on ranks, with main effects only. Ranks let pruned trials count, although their
scores are from earlier epochs. Fitting all parameters together keeps an idle one from taking credit for a good one that
TPE came to propose along with it. Optuna's evaluators give shares that add up to 1 even for pure noise.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter
from numpy.typing import NDArray
from scipy.special import fdtrc

from pretune.config.space import Choice, Dimension, Range
from pretune.decision.search import Search
from pretune.kinds import Value
from pretune.report.page.blocks import (
    ACCENT,
    MUTED,
    Block,
    Chart,
    Columns,
    Mark,
    Paragraph,
    Section,
    Strips,
    Table,
    TableName,
    Tone,
    dots,
    draw,
)
from pretune.report.runs import (
    RULED_OUT,
    is_edited,
    is_number,
    merit,
    metric,
    objective,
    state_of,
    value_cell,
    whole_space,
)
from pretune.report.sheets import Cell, Sheet
from pretune.store.run import Run, ended_trials

Floats = NDArray[np.float64]

_SPARE_TRIALS = 6
_FALSE_ALARMS = 0.05

_TITLE = "Parameters"
_TONES: dict[str, Tone] = {"pruned": "muted", "complete": "accent"}
_DOTS = 40
_BINS = 5


@dataclass(frozen=True)
class Importance:
    """How much one parameter matters, and whether chance could account for that."""

    share: float
    """Of the ranks' variance, in percent: what only this parameter explains, less what chance would."""
    within_noise: bool


class VarianceAnalysis:
    """A fit of the trials' ranks to their parameters, which rates each by what is lost without it."""

    def __init__(self, searched: Mapping[str, Dimension], trials: Sequence[Mapping[str, Value]]) -> None:
        self._count = len(trials)
        self._terms = {name: _terms(each, [trial.get(name) for trial in trials]) for name, each in searched.items()}

    @property
    def trials_needed(self) -> int:
        return 1 + sum(terms.shape[1] for terms in self._terms.values()) + _SPARE_TRIALS

    def importances(self, ranks: Floats) -> dict[str, Importance]:
        """Leave out the parameters that never varied, or never apart from the others."""
        total = float(np.square(ranks - ranks.mean()).sum())
        unexplained, used = self._fit(ranks)
        spare, found = self._count - used, {}
        noise = max(unexplained / spare, 1e-9)
        for name in self._terms:
            without, fewer = self._fit(ranks, name)
            if freedom := used - fewer:
                gain = max(0.0, without - unexplained)
                chance = float(fdtrc(freedom, spare, gain / freedom / noise))
                share = 100 * max(0.0, gain - freedom * noise) / total if total else 0.0
                found[name] = Importance(share, chance * len(self._terms) > _FALSE_ALARMS)
        return dict(sorted(found.items(), key=lambda item: -item[1].share))

    def _fit(self, ranks: Floats, without: str | None = None) -> tuple[float, int]:
        kept = (terms for name, terms in self._terms.items() if name != without)
        design = np.hstack([np.ones((self._count, 1)), *kept])
        weights, _, used, _ = np.linalg.lstsq(design, ranks, rcond=1e-9)
        return float(np.square(ranks - design @ weights).sum()), int(used)


def _terms(dimension: Dimension, values: list[Value | None]) -> Floats:
    """Centre them among the trials that have the parameter, so that whether it applies is credited to its parent."""
    applies, present = np.array([value is not None for value in values]), [each for each in values if each is not None]
    distinct = [*dict.fromkeys(present)]
    if len(distinct) < 2:
        return np.zeros((len(values), 0))
    if isinstance(dimension, Choice):
        columns = np.array([[value == level for level in distinct[1:]] for value in present], float)
    else:
        place = np.log(np.array(present, float)) if dimension.log else np.array(present, float)
        # Quadratic at the least, since a range's best value usually lies inside it.
        degree = min(len(distinct) - 1, 2 if len(present) < 60 else 4)
        columns = np.vander((place - place.mean()) / place.std(), degree + 1).astype(float)[:, :-1]
    terms = np.zeros((len(values), columns.shape[1]))
    terms[applies] = columns - columns.mean(axis=0)
    return terms


def parameters_section(search: Search) -> Section:
    searched = dict(whole_space(search).searched)
    trials = [trial for trial in ended_trials(search.runs) if state_of(trial) != RULED_OUT]
    if isinstance(search.settings.shots, list):
        searched["shots"] = Choice(tuple(search.settings.shots))
    if not searched:
        return Section.absent(_TITLE, "No parameter was searched.")
    if not (scores := [objective(trial) for trial in trials if trial.result]):
        return Section.absent(_TITLE, "No trial has a score.")

    importance = _importance(search, searched, trials)
    effects: list[Block] = []
    rows: list[list[Cell]] = []
    # Tables first and charts last, so that blocks of one height lie side by side.
    for name, dimension in sorted(searched.items(), key=lambda item: isinstance(item[1], Range)):
        if groups := _groups(name, searched, trials):
            rows += [[name, value, *_summary(group)] for value, group in groups]
            if isinstance(dimension, Range):
                effects.append(_scatter(name, dimension, [each for _, group in groups for each in group], search))
            else:
                effects.append(_strips(name, groups, min(scores), max(scores)))
    caption = (
        f"Validation {metric(search)} by value, among the trials that have the parameter. Blue trials are complete, "
        "and medians are of those alone. Grey ones were pruned, and stand where they stopped."
    )
    if not search.settings.is_grid:
        caption += " The other parameters vary too, so these are no controlled comparisons: a grid gives those."
    if is_edited(search):
        caption += " The trials of every version of the space are here."
    files: dict[TableName, Sheet] = {"importance": importance.sheet} if isinstance(importance, Table) else {}
    counts = ["Trials", "Complete", "Pruned", "Failed"]
    files["effects"] = Sheet(["Parameter", "Value", *counts, "Median val", "Best val"], rows)
    return Section(
        _TITLE, [importance, Paragraph("Effects", "heading"), Paragraph(caption, "quiet"), Columns(effects)], files
    )


def _importance(search: Search, searched: dict[str, Dimension], trials: list[Run]) -> Table | Paragraph:
    analysis = VarianceAnalysis(searched, [_values(trial, searched) for trial in trials])
    if len(trials) < analysis.trials_needed:
        return Paragraph(
            f"Too few trials have ended to rate importance: {len(trials)}, where these parameters need at least "
            f"{analysis.trials_needed}."
        )
    standings = [merit(trial, search.settings) for trial in trials]
    # Rounded, so that a tie-break alone makes no parameter matter.
    keys = np.array([(state, rung, round(score, 2)) for state, rung, score in standings])
    _, places, ties = np.unique(keys, axis=0, return_inverse=True, return_counts=True)
    found = analysis.importances((ties.cumsum() - ties / 2)[places.ravel()])
    if not found:
        return Paragraph("No parameter has varied apart from the others, so importance cannot be rated.")

    rows: list[list[Cell]] = [
        [
            name,
            each.share,
            sum(name in _values(trial, searched) for trial in trials),
            "within noise" if each.within_noise else "matters",
        ]
        for name, each in found.items()
    ]
    bars = [[Mark("bar", 0, each.share, "muted" if each.within_noise else "accent")] for each in found.values()]
    caption = (
        "Importance is the share of the variance in the trials' validation ranks that this parameter alone explains. "
        "Pruned trials rank below complete ones, the earliest cut lowest, and failed ones last. "
        "Noise and interactions make up the rest."
    )
    if unrated := [name for name in searched if name not in found]:
        caption += f" Too little varied to rate: {', '.join(unrated)}."
    return Table(Sheet(["Parameter", "Importance (%)", "Trials", "Finding"], rows), caption, Strips.around_zero(bars))


def _values(trial: Run, searched: dict[str, Dimension]) -> dict[str, Value]:
    """Leave out a word, such as `auto`, that a parameter had before an edit made it a range."""
    values = trial.params | ({"shots": trial.shots} if trial.shots else {})
    ranges = {name for name, dimension in searched.items() if isinstance(dimension, Range)}
    return {name: value for name, value in values.items() if name not in ranges or is_number(value)}


def _groups(name: str, searched: dict[str, Dimension], trials: list[Run]) -> list[tuple[Cell, list[Run]]]:
    """Return the trials of each value of a choice, or of each fifth of a range, where there are any."""
    dimension = searched[name]
    having = [(value, trial) for trial in trials if (value := _values(trial, searched).get(name)) is not None]
    if isinstance(dimension, Choice):
        labels = [*map(value_cell, dimension.values)]
        places = [dimension.values.index(value) if value in dimension.values else None for value, _ in having]
    else:
        edges = (np.geomspace if dimension.log else np.linspace)(dimension.low, dimension.high, _BINS + 1)
        labels = [f"{edges[at]:.3g} to {edges[at + 1]:.3g}" for at in range(_BINS)]
        places = np.digitize(np.array([value for value, _ in having], float), edges[1:-1]).tolist()
    groups: list[list[Run]] = [
        [trial for (_, trial), place in zip(having, places, strict=True) if place == at] for at in range(len(labels))
    ]
    return [(label, group) for label, group in zip(labels, groups, strict=True) if group]


def _summary(group: list[Run]) -> list[Cell]:
    states, scores = Counter(trial.state for trial in group), _scores(group, "complete")
    counts = [len(group), states["complete"], states["pruned"], states["failed"]]
    return [*counts, median(scores) if scores else None, max(scores, default=None)]


def _scores(group: list[Run], state: str) -> list[float]:
    return sorted(objective(trial) for trial in group if trial.state == state)


def _strips(name: str, groups: list[tuple[Cell, list[Run]]], low: float, high: float) -> Table:
    rows: list[list[Cell]] = []
    marks: list[list[Mark]] = []
    for value, group in groups:
        trials, complete, _, _, middle, _ = _summary(group)
        rows.append([str(value), f"{complete} of {trials}", middle])
        # From the best down, so that thinning a crowd keeps the best.
        step = math.ceil(len(group) / _DOTS)
        dots = ((score, tone) for state, tone in _TONES.items() for score in _scores(group, state)[::-step])
        marks.append([Mark("dot", score, score, tone) for score, tone in dots])
    return Table(Sheet([name, "Complete", "Median"], rows), strips=Strips(marks, round(low, 2), round(high, 2)))


def _scatter(name: str, dimension: Range, trials: list[Run], search: Search) -> Chart:
    def paint(axes: Axes) -> None:
        for state, colour in (("pruned", MUTED), ("complete", ACCENT)):
            dots(axes, [(each.params[name], objective(each)) for each in trials if each.state == state], colour)
        axes.update_datalim([(dimension.low, 0), (dimension.high, 0)], updatey=False)
        if dimension.log:
            axes.set_xscale("log")
            axes.xaxis.set_major_locator(LogLocator(subs=(1, 3) if dimension.high / dimension.low < 1000 else (1,)))
            axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
            axes.xaxis.set_minor_formatter(NullFormatter())
        else:
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=not dimension.is_real))
        axes.autoscale_view()

    return Chart(draw(paint, name, f"Validation {metric(search)} (%)", 2.4), f"Each trial's score by its {name}")
