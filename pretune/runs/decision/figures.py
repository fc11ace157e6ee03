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
class Standing:
    """One configuration's results over its seeds."""

    name: str
    """What the tables call it."""
    kind: GroupKind
    """One of `trial`, `defaults`, `zeroshot` and `probe`."""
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
