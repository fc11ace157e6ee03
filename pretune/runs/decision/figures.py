"""Means and spreads over seeds, as a paper's table has them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean, stdev

from pretune.data.draw import Shots
from pretune.parts.core.parameter import Params
from pretune.runs.decision.groups import GroupKind, RunGroup
from pretune.training.history import Outcome
from pretune.training.scores import harmonic_mean, mean_accuracy


@dataclass(frozen=True)
class Spread:
    """A score's mean and standard deviation over seeds."""

    mean: float
    sd: float | None
    """The sample's, which one seed does not have."""


@dataclass(frozen=True)
class Figures:
    """A configuration's test scores over its seeds. Without new classes, `base` is the accuracy on all."""

    base: Spread | None
    new: Spread | None
    h: Spread | None
    """Of each seed's own H."""
    h_of_means: float | None
    """The H of the mean Base and the mean New, which is what papers print for a data set."""
    balanced: Spread | None
    all: Spread | None


@dataclass(frozen=True)
class Standing:
    """A configuration over its seeds."""

    name: str
    kind: GroupKind
    trial: int | None
    params: Params
    shots: Shots | None
    runs: int
    failed: int
    val: Spread | None
    """Of the objective."""
    test: Figures
    """With several data sets, of each seed's mean over them."""
    datasets: dict[str, Figures]
    """Empty if there is only one."""
    mean_of_hs: float | None
    """The mean of the data sets' `h_of_means`. Some papers average so, and others as `test.h_of_means` does."""


def standing_of(group: RunGroup) -> Standing:
    runs = group.runs
    outcomes = [run.outcome for run in runs if run.outcome]
    names = runs[0].datasets if runs else {}
    datasets = {name: _on_one_dataset([run.datasets[name] for run in runs]) for name in names}
    return Standing(
        group.name,
        group.kind,
        group.trial,
        group.params,
        None if group.kind == "zeroshot" else group.ended[0].shots,
        len(runs),
        len(group.ended) - len(runs),
        spread([round(outcome.objective, 2) for outcome in outcomes]),
        figures_of(outcomes) if datasets else _on_one_dataset(outcomes),
        datasets,
        mean_accuracy([each.h_of_means for each in datasets.values()]),
    )


def figures_of(outcomes: Sequence[Outcome]) -> Figures:
    base, new, h = (spread([getattr(outcome.test, part) for outcome in outcomes]) for part in ("base", "new", "h"))
    balanced = spread([outcome.balanced.test for outcome in outcomes if outcome.balanced])
    h_of_means = round(harmonic_mean(base.mean, new.mean), 2) if base and new else None
    among_all = [outcome.test.all for outcome in outcomes]
    # Runs of format 1 lack it, and a mean over the other seeds would not compare.
    return Figures(base, new, h, h_of_means, balanced, None if None in among_all else spread(among_all))


def _on_one_dataset(outcomes: Sequence[Outcome]) -> Figures:
    """One run has one H. Working it out again from its rounded halves could give another."""
    figures = figures_of(outcomes)
    return replace(figures, h_of_means=outcomes[0].test.h) if len(outcomes) == 1 else figures


def spread(values: Sequence[float | None]) -> Spread | None:
    present = [value for value in values if value is not None]
    if not present:
        return None
    sd = round(stdev(present), 2) if len(present) > 1 else None
    return Spread(round(fmean(present), 2), sd)
