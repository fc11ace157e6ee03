"""The choice, made on validation images, and then how it compares on test images that had no say in it."""

from dataclasses import dataclass
from statistics import fmean
from typing import Literal, cast

import numpy as np

from pretune.runs.decision.figures import Standing, standing_of
from pretune.runs.decision.groups import GroupKind, RunGroup
from pretune.runs.decision.intervals import ImageNoise, contributions, difference_interval
from pretune.runs.folder import SearchFolder
from pretune.runs.records import Listing, Record

Metric = Literal["h", "base", "new", "all", "balanced"]


@dataclass(frozen=True)
class Comparison:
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
class Verdict:
    """What a search concludes: its best configuration, and how surely that beats each rival."""

    confirmed: bool
    """Whether it rests on several seeds. If not, the intervals leave out seed noise, which is often the larger part."""
    metric: Metric
    """The score that is compared: `h`, `base`, `new`, `all` or `balanced`."""
    val_metric: Metric
    """The validation score that chose. It differs from `metric` where only base classes were validated on."""
    compared_on: Literal["test", "val"]
    """This is `test`, or `val` if there are no test scores. Validation images flatter whatever was chosen on them."""
    best: Standing
    """The configuration that won."""
    standings: list[Standing]
    """The configurations that were weighed, with the winner first."""
    comparisons: list[Comparison]
    """The winner against each of its rivals."""
    redrawn: list[str]
    """Which of the splits `train` and `val` have images that differ between the seeds."""
    unconfirmed_leaders: list[int]
    """The trials that have come to lead since the confirmation, and so had no part in it."""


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
) -> Verdict:
    """The groups are `in_order`. The best meets the next trial, each arm's best, and all that needed no search."""
    best, *others = groups
    runner_up = next((each for each in others if each.kind == "trial"), None)
    rivals = [each for each in others if each.runs and (each.kind != "trial" or each.title or each is runner_up)]
    outcomes = [run.outcome for run in best.runs if run.outcome]
    metric = cast(Metric, "balanced" if any(each.balanced for each in outcomes) else objective)
    tested, confirmed = _tested(best.runs[0], metric) is not None, len(best.ended) > 1

    def figure(run: Record) -> float:
        return _tested(run, metric) or 0 if tested else _validated(run)

    def compare(rival: RunGroup) -> Comparison | None:
        by_draw = {run.draw: run for run in rival.runs}
        only = rival.runs[0] if len(rival.ended) == 1 else None
        pairs = [(run, other) for run in best.runs if (other := by_draw.get(run.draw, only))]
        if not pairs:
            return None
        differences = [figure(run) - figure(other) for run, other in pairs]
        mean, noise = round(fmean(differences), 2), _image_noise(pairs, folder, listings, metric) if tested else None
        if noise is None or (len(pairs) < 2 and confirmed):
            return Comparison(rival.name, rival.kind, mean, None, None, True)
        low, high = (round(end, 2) for end in difference_interval(differences, noise, len(rivals)))
        could_be_the_seed = not confirmed and rival.kind != "zeroshot"
        return Comparison(rival.name, rival.kind, mean, low, high, could_be_the_seed or low <= 0 <= high)

    standings = [*map(standing_of, groups)]
    return Verdict(
        confirmed=confirmed,
        metric=metric,
        val_metric="balanced" if any(each.val.h is None for each in outcomes) else metric,
        compared_on="test" if tested else "val",
        best=standings[0],
        standings=standings,
        comparisons=[comparison for rival in rivals if (comparison := compare(rival))],
        redrawn=redrawn if confirmed else [],
        unconfirmed_leaders=unconfirmed_leaders,
    )


def _tested(record: Record, metric: Metric) -> float | None:
    assert record.outcome
    return record.outcome.balanced.test if record.outcome.balanced else getattr(record.outcome.test, metric)


def _validated(record: Record) -> float:
    assert record.outcome
    return round(record.outcome.objective, 2)


def _image_noise(
    pairs: list[tuple[Record, Record]], folder: SearchFolder, listings: dict[str, Listing], metric: Metric
) -> ImageNoise | None:
    datasets = []
    for name, listing in listings.items():
        differences = []
        for run, other in pairs:
            ours, theirs = (folder.predictions(each, name, among_all=metric == "all") for each in (run, other))
            if ours is None or theirs is None:
                return None
            differences.append(contributions(ours, listing, metric) - contributions(theirs, listing, metric))
        datasets.append(ImageNoise.of(np.mean(differences, axis=0), listing, metric))
    return ImageNoise.of_mean(datasets) if datasets else None
