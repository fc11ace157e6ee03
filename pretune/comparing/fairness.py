"""What a reader should know before crediting a difference to the two methods."""

from collections.abc import Iterator

from pretune.comparing.contender import ComparedModel
from pretune.comparing.sittings import SideTest
from pretune.data.validation import VALIDATIONS
from pretune.decision.plan import what_is_lacking
from pretune.store.run import ended_trials


def unequal_terms(a: ComparedModel, b: ComparedModel, ours: SideTest, theirs: SideTest) -> Iterator[str]:
    if ours.backbone != theirs.backbone:
        yield "The two have different backbones."
    if ours.select_on != theirs.select_on and all(VALIDATIONS[side.select_on].chooses for side in (ours, theirs)):
        yield f"They were chosen on different images: select_on is {ours.select_on} and {theirs.select_on}."
    precisions = [" and ".join(sorted(side.precisions())) for side in (a, b)]
    if all(precisions) and precisions[0] != precisions[1]:
        yield (
            f"They were computed in different precisions, which can itself move a score: {a.name} in {precisions[0]}, "
            f"and {b.name} in {precisions[1]}."
        )
    if not (a.search and b.search):
        return
    shots = [side.runs[0].shots or search.settings.shots for side, search in ((a, a.search), (b, b.search))]
    if shots[0] != shots[1]:
        yield f"They trained on different numbers of images a class: shots is {shots[0]} and {shots[1]}."
    trials = [len(ended_trials(search.runs)) for search in (a.search, b.search)]
    if a.is_winner and b.is_winner and trials[0] != trials[1]:
        yield f"The searches had different budgets: {trials[0]:,} and {trials[1]:,} trials."


def reservations(side: ComparedModel) -> Iterator[str]:
    if not side.search:
        return
    if side.is_winner:
        yield from (f"{side.name}: {remark}" for remark in side.search.precision_remarks)
    if side.runs[0].state == "pruned":
        yield f"{side.name} was pruned at epoch {side.runs[0].epochs}."
    if side.runs[0].folds_only:
        yield f"{side.name} trained on folds of the base classes, and so its prompt has not learned them all."
    if side.is_winner and (lack := what_is_lacking(side.search)):
        yield f"{side.name} is unfinished, so its winner may change: {lack}."
    if side.is_winner and (verdict := side.search.verdict) and verdict.best.failed:
        yield f"The winner of {side.name} failed on {verdict.best.failed} of its seeds, which are left out."
