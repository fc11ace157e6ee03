"""The choice, made on validation images, and then how it compares on test images that had no say in it."""

from dataclasses import dataclass, field, replace
from typing import Literal, cast

import numpy as np

from pretune.data.listing import Listing
from pretune.decision.comparison import Paired, compare
from pretune.decision.groups import GroupKind, GroupSummary, RunGroup, summary_of
from pretune.store.folder import SearchFolder
from pretune.store.run import Run, label, ranked

Metric = Literal["h", "base", "new", "all", "balanced", "penalised"]


@dataclass(frozen=True)
class Rivalry:
    """The best configuration against one rival, paired by seed and by image.

    A verdict's intervals are so wide that all of them together hold 95% of the time.
    """

    rival: str
    """The rival's name."""
    kind: GroupKind
    """What the rival is. One of `trial`, `defaults`, `zeroshot` and `probe`."""
    difference: float
    """The best configuration's score less the rival's, in points."""
    low: float | None
    """The lower end of the 95% interval, or `null` if there is too little to estimate one."""
    high: float | None
    """The upper end of the 95% interval, or `null` if there is too little to estimate one."""
    within_noise: bool
    """Whether the difference could be chance: its interval includes 0 or is not known, or the rival was trained too and
    there is only one seed.
    """


@dataclass(frozen=True)
class EnsembleVerdict:
    """An ensemble's scores, and how surely it beats the best single configuration and that one's rivals."""

    summary: GroupSummary
    """Its name and its scores."""
    members: list[str]
    """What the search calls its members."""
    is_winner: bool
    """Whether the search's folder stands for it. An ensemble of seeds is never the winner."""
    has_more_shots: bool
    """Whether its members trained on different images. If so, it does not compare with a figure for that many shots."""
    comparisons: list[Rivalry]
    """The ensemble against the best single configuration, and against what needed no search."""


@dataclass(frozen=True)
class Verdict:
    """What a search concludes: its best configuration, and how surely that beats each rival."""

    confirmed: bool
    """Whether it rests on several seeds. If not, the intervals leave out seed noise, which is often the larger part."""
    metric: Metric
    """The score that is compared: `h`, `base`, `new`, `all` or `balanced`."""
    val_metric: Metric
    """The validation score that chose. It differs from `metric` where only base classes were validated on, and is
    `penalised` under `select_on: base_drift`.
    """
    compared_on: Literal["test", "val"]
    """This is `test`, or `val` if there are no test scores. Validation images flatter whatever was chosen on them."""
    best: GroupSummary
    """The configuration that won."""
    standings: list[GroupSummary]
    """The configurations that were weighed, with the winner first."""
    comparisons: list[Rivalry]
    """The winner against each of its rivals."""
    redrawn: list[str]
    """Which of the splits `train` and `val` have images that differ between the seeds."""
    unconfirmed_leaders: list[int]
    """The trials that have come to lead since the confirmation, and so had no part in it."""
    ensembles: list[EnsembleVerdict] = field(default_factory=list)
    """Any ensemble of the best trials, and any of the best configuration's seeds. All else is about single runs."""


def in_order(groups: list[RunGroup]) -> list[RunGroup]:
    """Put first, from the best down, those that can be chosen. The defaults can, unless one seed is all there is."""
    confirmed = any(len(each.ended) > 1 for each in groups)
    eligible = [each for each in groups if each.kind == "trial" or (confirmed and each.kind == "defaults")]
    others = [each for each in groups if each not in eligible]
    return sorted(eligible, key=lambda each: each.rank, reverse=True) + others


def verdict_of(
    groups: list[RunGroup],
    folder: SearchFolder,
    listings: dict[str, Listing],
    redrawn: list[str],
    unconfirmed_leaders: list[int],
    objective: str,
    val_metric: str,
) -> Verdict:
    """The groups are `in_order`. The best meets the next trial, each arm's best, and all that needed no search."""
    best, *others = groups
    runner_up = next((each for each in others if each.kind == "trial"), None)
    rivals = [each for each in others if each.runs and (each.kind != "trial" or each.title or each is runner_up)]
    results = [run.result for run in best.runs if run.result]
    metric = _metric_of(best, objective)
    tested, confirmed = results[0].on_test(metric) is not None, len(best.ended) > 1
    pairings = [(rival, pairs_of(best, rival)) for rival in rivals]
    standings = [*map(summary_of, groups)]
    return Verdict(
        confirmed=confirmed,
        metric=metric,
        val_metric=cast(Metric, val_metric),
        compared_on="test" if tested else "val",
        best=standings[0],
        standings=standings,
        comparisons=_rivalries(pairings, metric, folder, listings, confirmed=confirmed),
        redrawn=redrawn if confirmed else [],
        unconfirmed_leaders=unconfirmed_leaders,
    )


def ensemble_verdict(
    ensemble: Run,
    members: list[Run],
    singles: list[RunGroup],
    folder: SearchFolder,
    listings: dict[str, Listing],
    redrawn: list[str],
    objective: str,
) -> EnsembleVerdict:
    """The `singles` are on its members' seeds, with the best first. It meets each of their runs."""
    group, of_seeds = RunGroup([ensemble]), ensemble.averages_seeds
    rivals = [each for each in singles if each.runs and (each is singles[0] or each.kind != "trial")]
    rivals = [each for each in rivals if not each.runs[0].folds_only]  # which has no test scores until its refit
    pairings = [(rival, [(ensemble, run) for run in rival.runs]) for rival in rivals]
    return EnsembleVerdict(
        summary_of(group),
        [*map(label, members)],
        is_winner=not of_seeds,
        has_more_shots=of_seeds and "train" in redrawn,
        comparisons=_rivalries(pairings, _metric_of(group, objective), folder, listings, confirmed=False),
    )


def _metric_of(group: RunGroup, objective: str) -> Metric:
    return cast(Metric, "balanced" if any(run.result and run.result.balanced for run in group.runs) else objective)


def _rivalries(
    pairings: list[tuple[RunGroup, list[tuple[Run, Run]]]],
    metric: Metric,
    folder: SearchFolder,
    listings: dict[str, Listing],
    *,
    confirmed: bool,
) -> list[Rivalry]:
    """Each rival comes with pairs of our run and its own. Unless `confirmed`, ours rest on one seed."""

    def against(rival: RunGroup, pairs: list[tuple[Run, Run]]) -> Rivalry:
        results = [(ours.result, theirs.result) for ours, theirs in pairs if ours.result and theirs.result]
        tested = results[0][0].on_test(metric) is not None
        has_interval = tested and (len(pairs) > 1 or not confirmed)
        datasets = paired(pairs, folder, listings) if has_interval else {}
        is_whole = len(datasets) == len(listings) and all(each.can_score(metric) for each in datasets.values())
        scores = [
            (a.on_test(metric) or 0, b.on_test(metric) or 0) if tested else (a.validated, b.validated)
            for a, b in results
        ]
        found = compare([*datasets.values()] if is_whole else [], metric, scores=scores, among=len(pairings))
        could_be_the_seed = not confirmed and rival.kind != "zeroshot"
        within_noise = could_be_the_seed or found.within_noise
        return Rivalry(rival.name, rival.kind, found.difference, found.low, found.high, within_noise)

    return [against(rival, pairs) for rival, pairs in pairings if pairs]


def standing_trial(runs: list[Run], folder: SearchFolder, listings: dict[str, Listing]) -> Run | None:
    """Return the best trial whose cross-validated lead over a classifier's first is more than noise, or else the first.

    Among many close candidates, the top one is mostly lucky.
    """
    trials = ranked(runs)
    first = min(trials, key=lambda trial: trial.number, default=None)

    def leads(trial: Run, rival: Run) -> bool:
        datasets = []
        for name, listing in listings.items():
            ours, theirs = (folder.held_out(run, name).take(range(len(listing.pool))) for run in (trial, rival))
            datasets.append(Paired(listing.only_pool, [ours], [theirs]))
        found = compare(datasets, "balanced", mcnemar=True) if datasets else None
        return found is not None and found.difference > 0 and not found.within_noise

    return first and next(trial for trial in trials if trial is first or leads(trial, first))


def can_be_beaten(trial: Run, folder: SearchFolder, listings: dict[str, Listing]) -> bool:
    """Tell whether a classifier without any mistake on the folds would lead this one by more than noise."""
    datasets = []
    for name, listing in listings.items():
        own, pool = folder.held_out(trial, name).take(range(len(listing.pool))), listing.only_pool
        datasets.append(Paired(pool, [replace(own, predicted=np.array(pool.labels))], [own]))
    found = compare(datasets, "balanced", mcnemar=True)
    return found.difference > 0 and not found.within_noise


def pairs_of(group: RunGroup, rival: RunGroup) -> list[tuple[Run, Run]]:
    """Pair their runs by draw. Zero-shot's one run serves for all."""
    by_draw = {run.draw: run for run in rival.runs}
    is_alone = len(rival.ended) == 1 and (rival.kind == "zeroshot" or len(group.ended) == 1)
    only = next(iter(rival.runs), None) if is_alone else None
    return [(run, other) for run in group.runs if (other := by_draw.get(run.draw, only))]


def paired(pairs: list[tuple[Run, Run]], folder: SearchFolder, listings: dict[str, Listing]) -> dict[str, Paired]:
    """Return some pairs of runs' predictions, on each data set whose test images all of them have answered."""
    datasets = {}
    for name, listing in listings.items():
        stored = (folder.predictions(run, name) for pair in pairs for run in pair)
        found = [each for each in stored if each and len(each.predicted) == len(listing.labels)]
        if len(found) == 2 * len(pairs):
            datasets[name] = Paired(listing, found[::2], found[1::2])
    return datasets
