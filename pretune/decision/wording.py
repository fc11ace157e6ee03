"""A verdict in sentences, which claim no more than its intervals allow."""

from collections.abc import Collection, Iterator

from pretune.decision.groups import Spread
from pretune.decision.quality import Estimate, Quality
from pretune.decision.search import Search
from pretune.decision.verdict import EnsembleVerdict, Rivalry, Verdict
from pretune.errors import some
from pretune.formatting import SCORE_NAMES, percent, signed_text
from pretune.store.run import brief


def spread_text(spread: Spread | None) -> str:
    if spread is None:
        return "-"
    return percent(spread.mean) + ("" if spread.sd is None else f" ± {percent(spread.sd)}")


def selection(search: Search) -> str:
    settings = search.settings
    rule = f"{settings.validation.statement} (select_on: {settings.select_on})."
    if search.manifest.searches:
        return f"The searched rows' values were {rule[0].lower()}{rule[1:]}"
    if settings.rows:
        return "No row is chosen as a winner."
    if isinstance(settings.shots, list):
        return f"Nothing was chosen, since numbers of shots do not compete (select_on: {settings.select_on})."
    return rule


def stamp(search: Search) -> list[str]:
    """Return what must go wherever these results go."""
    settings = search.settings
    objective = [] if settings.objective == "h" else [f"The objective is {SCORE_NAMES[settings.objective]}."]
    remarks = [*search.precision_remarks, *search.manifest.provenance.remarks(), *_use_of_unlabelled(search)]
    return [*_fixed_values(search), selection(search), *objective, *remarks, *search.damage_remarks]


def _fixed_values(search: Search) -> Iterator[str]:
    fixed = [f"{name}={brief(value)}" for name, value in search.space.fixed.items() if name != "method"]
    if fixed and not search.settings.is_grid and len(search.qualities) != 1:
        yield f"The defaults ran with this search's fixed values: {' '.join(fixed)}."


def outcome(search: Search) -> Iterator[str]:
    """Yield the verdict, and why its winner need not have the highest score in a list of the runs."""
    if not ((verdict := search.verdict) and (winner := search.winner)):
        return
    if len(search.qualities) == 1:
        yield classifier_headline(verdict.best.name, *search.qualities.values())
    else:
        yield headline(verdict)
    if winner.role == "ensemble":
        reason = "An ensemble wins whatever its members scored, since choosing among those is mostly luck."
    elif verdict.confirmed:
        reason = (
            "The configuration with the best mean over several seeds wins, and the winner is its best run on those. "
            "A single run leads partly by luck, and other seeds had other validation images."
        )
    elif search.settings.validation.makes_classifier:
        reason = "The first trial wins unless another beats it by more than noise."
    else:
        reason = "Only a trial that ran to its end can win, and neither a pruned one nor a baseline."
    yield f"Other runs may have higher scores than the winner. {reason} Test scores have no say."
    yield from (comparison_text(each, verdict) for each in verdict.comparisons)
    yield from (ensemble_headline(each, verdict) for each in verdict.ensembles if each.is_winner)
    yield selection(search)


def _use_of_unlabelled(search: Search) -> Iterator[str]:
    winner = search.winner
    runs = search.sources_of(winner) if winner and winner.role == "ensemble" else filter(None, [winner])
    taught = [run for run in runs if run.params.get("self_training")]
    weights = {(run.params | result.chosen)["unlabelled_weight"] for run in taught for result in run.results.values()}
    if any(weights):
        shares = some(sorted(f"{each:g}" for each in weights))
        yield f"The winner uses the unlabelled images, with unlabelled_weight {shares}."
    elif any(run.params["unlabelled_weight"] for run in taught):
        yield "The winner does without the unlabelled images, since validation showed no gain."


def own_runs(search: Search) -> str:
    """Say which runs a table or a chart of the trials shows."""
    seeds = [*dict.fromkeys(str(draw.seed) for draw in search.settings.draws)]
    runs = f"Single runs, on the search's own seed{'s' * (len(seeds) > 1)} {some(seeds)}."
    return f"{runs} The verdict rests on reruns instead, whose scores differ." if search.confirmed else runs


def judged_runs(search: Search) -> str:
    """Say which the verdict rests on."""
    if not search.confirmed:
        return own_runs(search) if len(search.settings.draws) == 1 else "Each configuration's runs on all the seeds."
    seeds = sorted({run.drawn.seed for run in search.confirmed[0].ended})
    return f"Reruns on the fresh seeds {some([*map(str, seeds)], 6)}. Zero-shot needs no seed, and ran once."


def seeds_text(verdict: Verdict) -> str:
    """Say what a confirmed verdict's runs differ in."""
    return "each with its own draw of shots" if "train" in verdict.redrawn else "all with the same shots"


def unconfirmed_leaders(verdict: Verdict) -> Iterator[str]:
    if trials := [f"trial {number}" for number in verdict.unconfirmed_leaders]:
        yield f"Now leading on one seed, but not confirmed and so left out of this verdict: {some(trials)}."


def metric_name(verdict: Verdict, split: str) -> str:
    metric = verdict.metric if split == "test" else verdict.val_metric
    return SCORE_NAMES[metric]


def headline(verdict: Verdict) -> str:
    best = verdict.best
    test = getattr(best.test, verdict.metric)
    metric = metric_name(verdict, "test" if test else "val")
    score = f"test {metric} {spread_text(test)}" if test else f"validation {metric} {spread_text(best.val)}"
    if not verdict.confirmed:
        single = " single run" * any(each.is_winner for each in verdict.ensembles)
        return f"Best{single} on one seed, unconfirmed: {best.name}, with {score}."
    found = " No trial that was rerun on those seeds did better in validation." if best.kind == "defaults" else ""
    return f"Best configuration: {best.name}, with {score} over {best.runs} seeds.{found}"


def ensemble_headline(ensemble: EnsembleVerdict, verdict: Verdict) -> str:
    summary = ensemble.summary
    test = getattr(summary.test, verdict.metric)
    score = f", with test {metric_name(verdict, 'test')} {spread_text(test)}" if test else ""
    if ensemble.is_winner:
        return f"Winner: the {summary.name}{score}."
    return f"The ensemble of {verdict.best.name} on its {len(ensemble.members)} seeds is saved too{score}."


def ensemble_facts(ensemble: EnsembleVerdict) -> str:
    if ensemble.is_winner:
        numbers = sorted(int(name.rpartition(" ")[2]) for name in ensemble.members)
        return f"It averages the trials {some([*map(str, numbers)], 12)}, which all had the same shots."
    if ensemble.has_more_shots:
        shots = ensemble.summary.shots
        return (
            f"Each member had its own draw, so together they saw more than {shots} shots. It is no {shots}-shot figure."
        )
    return "Its members all had the same shots."


def classifier_headline(name: str, quality: Quality) -> str:
    kind = "held-out" if quality.test else "cross-validated"
    figure = _estimate(quality.test, quality, "test ") if quality.test else _estimate(quality.cross_validated, quality)
    return f"Classifier: {name}, with a {kind} balanced accuracy of {figure}."


def classifier_facts(quality: Quality, verdict: Verdict, best_trial: int | None) -> Iterator[str]:
    flatters = "on which the choice was made too"
    if quality.test:
        yield f"Cross-validation gives {_estimate(quality.cross_validated, quality)}, {flatters}."
    else:
        yield "There are no test images. The choice was made by that figure, which may flatter it a little."
    if not verdict.confirmed and best_trial != verdict.best.trial:
        yield f"Trial {best_trial} leads it in cross-validation, but by no more than noise."
    if quality.test and quality.fitted_images == quality.cross_validated.images:
        yield f"The saved model was fitted on {quality.fitted_images:,} images, and never on the test images."
    else:
        yield f"The saved model was then fitted on all {quality.fitted_images:,} images, after it had been scored."


def _estimate(estimate: Estimate, quality: Quality, kind: str = "") -> str:
    interval = f"95% interval {interval_text(estimate.low, estimate.high)}"
    covered = f" of only {estimate.classes:,} of the {quality.classes:,} classes" * (estimate.classes < quality.classes)
    return (
        f"{percent(estimate.balanced)} ({interval}) on {estimate.images:,} {kind}images{covered}{in_groups(estimate)}"
    )


def interval_text(low: float, high: float) -> str:
    return f"{percent(low)} to {percent(high)}"


def in_groups(estimate: Estimate) -> str:
    return f" in {estimate.groups:,} group{'s' * (estimate.groups > 1)}" if estimate.groups < estimate.images else ""


def comparison_text(comparison: Rivalry, verdict: Verdict, ensemble: EnsembleVerdict | None = None) -> str:
    """By default it is that of the best single configuration."""
    start = f"Against {comparison.rival}: {signed_text(comparison.difference)}"
    if comparison.low is None or comparison.high is None:
        return f"{start}, with too little to tell it from noise."
    ours = "the ensemble" if ensemble else verdict.best.name
    leader = ours if comparison.difference > 0 else comparison.rival
    finding = f"{leader} is better" if verdict.confirmed else f"{leader} is better on this seed"
    doubt = "one seed cannot tell which is better"
    if ensemble:
        finding, doubt = f"{leader} is better on these images", f"{leader} leads, but may not if both are trained again"
    if comparison.within_noise:
        finding = "within noise" if comparison.low <= 0 <= comparison.high else doubt
    return f"{start} (95% interval {signed_text(comparison.low)} to {signed_text(comparison.high)}): {finding}."


def caveats(verdict: Verdict, *, of_classifier: bool = False, ruled_out: Collection[str] = ()) -> Iterator[str]:
    """`ruled_out` names those that were above the limit on the cost, and so did not fail."""
    best = verdict.best
    for each in verdict.standings:
        if each.failed and each.name not in ruled_out:
            yield f"{each.failed} of the {each.failed + each.runs} runs of {each.name} failed."
    ahead = [
        each
        for each in verdict.standings
        if each.kind != "trial" and each.val and best.val and each.val.mean > best.val.mean
    ]
    if ahead:
        unpaired = "val" in verdict.redrawn and any(each.kind == "zeroshot" for each in ahead)
        remark = " Zero-shot was scored on one draw of those images." if unpaired else ""
        names = ", ".join(each.name for each in ahead)
        yield f"Ahead of it on validation {metric_name(verdict, 'val')}: {names}.{remark}"
    level = [each.name for each in verdict.standings[1:] if each.val and best.val and each.val.mean == best.val.mean]
    if level and not of_classifier:
        yield f"Level with it on validation, so that only a tie-break chose it: {some(level)}."
    yield from unconfirmed_leaders(verdict)
    if verdict.confirmed and "train" not in verdict.redrawn:
        yield "Every seed trained on the same images, so other training images could give another result."
    if verdict.confirmed and "val" not in verdict.redrawn:
        yield "Every seed was validated on the same images, so luck on those still flatters the validation scores."
    if verdict.compared_on == "val":
        yield "There are no test scores to compare, and validation scores flatter what was chosen on them."
    elif verdict.confirmed:
        yield f"Differences are in test {metric_name(verdict, 'test')}. The intervals cover both seeds and test images."
    elif not of_classifier:
        yield "These intervals cover the test images alone. Other seeds can differ far more, and change the order."


SETTLED = (
    "The search ended early, since its folds could not show any trial to be better: even one without a mistake would "
    "lead by no more than noise. To run the other trials all the same, add --set end_early=false."
)
