"""A whole comparison, from two models to its result, with what a reader should know before crediting a difference."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from pretune.comparing.sides import (
    ComparedModel,
    Match,
    SideTest,
    StoredTest,
    draws_from,
    match,
    namesakes,
    on_equal_seeds,
)
from pretune.data.validation import VALIDATIONS
from pretune.decision.comparison import Comparison, compare
from pretune.decision.plan import what_is_lacking
from pretune.errors import InputError, some
from pretune.observer import Observer
from pretune.store.run import ended_trials

if TYPE_CHECKING:
    from pretune.comparing.scoring import TestData


_Note = Callable[[str], None]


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
    shots = [side.runs[0].shots for side in (a, b)]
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


@dataclass(frozen=True)
class Side:
    """One of the two things that were compared."""

    path: str
    """The path of its folder or file."""
    name: str | None
    """What its search calls it, or `null` if it belongs to no search."""
    seeds: list[int]
    """The training seeds of its runs. The list is empty if it belongs to no search."""
    stored: bool
    """Whether its answers are those that its search stored, rather than scored anew."""


@dataclass(frozen=True)
class HeadToHead:
    """A comparison of two searches, runs or prompts."""

    a: Side
    """The first side."""
    b: Side
    """The second side."""
    images: int
    """How many common test images were compared, over all the data sets."""
    covers: list[str]
    """What the intervals allow to vary: `images`, and `seeds` too if each side has several."""
    metric: str
    """The name of the score that decides."""
    scores: dict[str, Comparison]
    """Each score that exists, under its name: `h`, `base`, `new`, `all` or `balanced`."""
    datasets: dict[str, Comparison]
    """With several data sets, each one's own figures in `metric`, by name."""
    remarks: list[str]
    """Sentences on what was left out, and on what makes the comparison unequal."""


class _Remarks(Observer):
    """Keeps the notes for the result, and passes progress on."""

    def __init__(self, observer: Observer) -> None:
        self.notes: list[str] = []
        self._observer = observer

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def stage(self, text: str) -> None:
        self._observer.stage(text)

    def images(self, doing: str, done: int, total: int) -> None:
        self._observer.images(doing, done, total)


def head_to_head(
    first: str,
    second: str,
    observer: Observer,
    test_data: "Callable[[Observer], TestData] | None" = None,
    backbones: tuple[str | None, str | None] = (None, None),
) -> HeadToHead:
    """Without `test_data`, there is nothing to score prompts on, and both sides need stored predictions."""
    remarks = _Remarks(observer)
    a, b = ComparedModel.find(first, remarks.note), ComparedModel.find(second, remarks.note)
    a, b = on_equal_seeds(a, b, remarks.note)
    matches = {"": _scored_match(a, b, test_data(remarks), backbones)} if test_data else _stored_matches(a, b, remarks)
    answers = {name: each.paired() for name, each in matches.items()}
    paired, sample = [*answers.values()], next(iter(matches.values()))

    metrics = [metric for metric in paired[0].metrics if all(metric in each.metrics for each in paired)]
    if not metrics:
        raise InputError("The data sets' common images have no score in common. Give runs' folders for one data set.")
    metric = _deciding_metric(a, b, metrics, remarks.note)
    for remark in (*unequal_terms(a, b, sample.a, sample.b), *reservations(a), *reservations(b)):
        remarks.note(remark)
    return HeadToHead(
        _side(a, sample.a),
        _side(b, sample.b),
        sum(len(each.places) for each in matches.values()),
        ["images", "seeds"] if len(a.runs) > 1 else ["images"],
        metric,
        {name: compare(paired, name) for name in metrics},
        {name: compare([each], metric) for name, each in answers.items() if paired[1:]},
        remarks.notes,
    )


def _stored_matches(a: ComparedModel, b: ComparedModel, observer: Observer) -> dict[str, Match]:
    for side in (a, b):
        if not side.has_predictions:
            raise InputError(f"{_why_no_predictions(side)} Give labelled images to score it on: --data D")
    matches = {}
    for name, other in _common_datasets(a, b, observer.note):
        ours, theirs = StoredTest(a, name), StoredTest(b, other)
        prefix = f"{name}: " if a.datasets[1:] or b.datasets[1:] else ""
        try:
            differing = partial(namesakes, ours, theirs, observer)
            matches[name] = match(ours, theirs, differing, partial(_prefixed, observer.note, prefix))
        except InputError as error:
            raise InputError(f"{prefix}{error}") from error
    return matches


def _prefixed(note: _Note, prefix: str, text: str) -> None:
    note(prefix + text)


def _why_no_predictions(side: ComparedModel) -> str:
    if side.runs and side.runs[0].folds_only:
        return f"{side.name} trained on folds of the base classes, and only a refit of it is tested."
    if side.search and not all(listing.images for listing in side.search.listings.values()):
        return f"The search of {side.name} had no test images."
    return f"{side.name} has no stored predictions."


def _common_datasets(a: ComparedModel, b: ComparedModel, note: _Note) -> list[tuple[str, str]]:
    """Two single data sets may have any names, since their images tell whether they are one."""
    if len(a.datasets) == len(b.datasets) == 1:
        return [(a.datasets[0], b.datasets[0])]
    common = [name for name in a.datasets if name in b.datasets]
    if not common:
        raise InputError(
            f"{a.name} has the data sets {some(a.datasets)}, and {b.name} has {some(b.datasets)}. If two of those are "
            "the same data, give a run's folder for that one, such as trials/0000/NAME."
        )
    if others := [name for name in (*a.datasets, *b.datasets) if name not in common]:
        note(f"These data sets are on one side only, and are left out: {some(others)}.")
    return [(name, name) for name in common]


def _scored_match(
    a: ComparedModel, b: ComparedModel, test_data: "TestData", backbones: tuple[str | None, str | None]
) -> Match:
    """Beside a prompt that must be scored, a search keeps its stored answers if the data is its own."""
    from pretune.comparing.scoring import ScoredTest

    is_another_test = test_data.all_images or test_data.definition.given != {"data"}
    may_keep = not is_another_test and a.has_predictions != b.has_predictions
    [source], observer = test_data.definition.settings.sources, test_data.observer

    def test(side: ComparedModel, backbone: str | None) -> SideTest:
        if may_keep and side.search and side.has_predictions:
            for dataset in side.datasets:
                if draws_from(source, side.search, dataset, observer):
                    return StoredTest(side, dataset)
        return ScoredTest(side, test_data, backbone)

    return match(test(a, backbones[0]), test(b, backbones[1]), set, observer.note)


def _deciding_metric(a: ComparedModel, b: ComparedModel, metrics: list[str], note: _Note) -> str:
    """Return what the searches maximised, if they agree, and otherwise the usual score."""
    objectives = [side.search.settings.objective for side in (a, b) if side.search]
    if len({*objectives}) > 1 and metrics != ["balanced"]:
        note(f"The searches maximised different scores: objective is {objectives[0]} and {objectives[1]}.")
    if "all" in objectives and "all" not in metrics and metrics != ["balanced"]:
        note("Only one side stored its answers among all the classes, and --data scores both anew.")
    return objectives[0] if len({*objectives}) == 1 and objectives[0] in metrics else metrics[0]


def _side(side: ComparedModel, test: SideTest) -> Side:
    return Side(str(side.path), side.subject, [run.seed for run in side.runs], isinstance(test, StoredTest))
