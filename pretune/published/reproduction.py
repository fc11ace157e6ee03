"""A table's grid, run or resumed, with each of its figures beside the published one."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Self

from pretune.backbone.compute import best_compute
from pretune.config.definition import Definition
from pretune.data.draw import Shots
from pretune.data.sources import dataset_names
from pretune.decision.groups import Figures, Spread, spread
from pretune.decision.search import Search
from pretune.decision.table import Line, Table
from pretune.errors import cause_of
from pretune.inference.assessment import assess, select_test_images
from pretune.inference.classifier import Classifier
from pretune.inference.locating import load_saved
from pretune.inference.predictions import evaluation_definition
from pretune.observer import Observer
from pretune.parts.core.parameter import Params
from pretune.published.tables import TableRequest
from pretune.results import Provenance, Score
from pretune.search import driver
from pretune.search.views import RunResult, SearchResult
from pretune.store.run import settings_text
from pretune.tracking.store import client_at, named_uri, without_password


class Transfer:
    """Scores prompts on target data sets that they were not trained on."""

    def __init__(self, targets: list[str], definition: Definition, tracking_uri: str, observer: Observer) -> None:
        self._targets = dict(zip(dataset_names(targets), targets, strict=True))
        self._settings, self._uri, self._observer = definition.settings, tracking_uri, observer
        self._registry = definition.registry
        self.provenances: dict[str, Provenance] = {}

    def accuracies(self, runs: list[RunResult]) -> Iterator[dict[str, float]]:
        """Yield each run's accuracy on each target, among all that target's classes, and add it to its MLflow run."""
        kept = {"test_shots": self._settings.test_shots, "skip_broken": self._settings.skip_broken}
        compute = best_compute(self._settings.precisions, gpu=self._settings.may_use_gpu)
        prompts = [load_saved(run.prompt or "") for run in runs]
        selections = {  # the prompts share their class names, which is all that a selection reads of one
            name: select_test_images(prompt, evaluation_definition(target, kept), self._observer, all_images=False)
            for prompt in prompts[:1]
            for name, target in self._targets.items()
        }
        for done, (run, prompt) in enumerate(zip(runs, prompts, strict=True), 1):
            self._observer.stage(f"Scoring prompt {done} of {len(runs)} on the targets")
            backbone = run.params.get("backbone", self._settings.backbone)
            classifier = Classifier(prompt, backbone, self._observer, compute, self._registry)
            found = {name: assess(classifier, selection) for name, selection in selections.items()}
            self.provenances = {name: each.provenance for name, each in found.items()}
            yield self._logged(run, {name: each.accuracy for name, each in found.items()})

    def _logged(self, run: RunResult, accuracies: dict[str, float]) -> dict[str, float]:
        try:
            for name, accuracy in accuracies.items() if run.run_id else ():
                client_at(self._uri).log_metric(run.run_id or "", f"target/{name}", accuracy)
        except Exception as error:  # whatever MLflow raises, the table must still reach the user
            self._observer.note(f"MLflow failed ({without_password(cause_of(error))}). The same command tries again.")
        return accuracies


@dataclass(frozen=True)
class Row:
    """A configuration's test scores on one data set, or their average, over its seeds."""

    name: str
    """What the table calls the configuration."""
    params: Params
    """The value of every parameter that applies."""
    shots: Shots | None
    """The most training images that it drew from each class."""
    data: str
    """The name of the data set, or of the average."""
    runs: int
    """The number of its runs that completed."""
    base: Spread | None = None
    """The accuracy on the base classes."""
    new: Spread | None = None
    """The accuracy on the new classes."""
    h: float | None = None
    """The H of the mean Base and the mean New."""
    mean_of_hs: float | None = None
    """In an average, the mean of the data sets' `h`. This is how PRE averages."""
    accuracy: Spread | None = None
    """The accuracy, where all the classes compete. It then takes the place of the four scores above."""
    published: Score | None = None
    """What the paper printed, if anything."""

    @classmethod
    def of(cls, line: Line, column: str, table: Table) -> Self:
        summary, figures, search = line.summary, line.figures[column], table.search
        varied = settings_text(summary.params, search.space.searched or ["method"])
        name = "zero-shot" if summary.kind == "zeroshot" else line.name if line.row else varied
        head = (name, summary.params, summary.shots, column, summary.runs)
        if search.on_all_classes or figures.new is None:
            return cls(*head, accuracy=figures.base)
        mean_of_hs = summary.mean_of_hs if column == table.average else None
        return cls(
            *head, figures.base, figures.new, figures.h_of_means, mean_of_hs, published=line.published.get(column)
        )


@dataclass(frozen=True)
class Reproduction:
    """A paper's table as pretune ran it, beside the published figures."""

    table: str
    """The table's name."""
    source: str
    """Where in which paper it stands."""
    comparable: bool
    """Whether the data, the backbone and the settings are all the paper's, and every run completed."""
    remarks: list[str]
    """Sentences on why it is not comparable, if so, and on the published figures."""
    rows: list[Row]
    """A row for each configuration on each data set, and on their average."""
    finished: bool
    """Whether no run is left to do."""
    out: str
    """The path of the search's folder."""
    tracking_uri: str
    """MLflow's store, without any password."""
    run_id: str | None
    """The id of the search's parent run in MLflow. Every `run_id` is `null` until MLflow has that run."""


def reproduce(
    request: TableRequest, out: Path | None, tracking_uri: str | None, observer: Observer, address: str | None = None
) -> tuple[Reproduction, Table]:
    """Return the search's table too, with a column for each target."""
    result, about = driver.search(request.definition, out, tracking_uri, observer, address), request.table
    table = Table.of(Search.open(Path(result.out)))
    table = replace(table, lines=[line for line in table.lines if line.group.kind != "probe"])
    provenances = [result.provenance]
    if request.targets and result.finished:
        transfer = Transfer(
            request.targets, request.definition, named_uri(tracking_uri) or result.tracking_uri, observer
        )
        table = _with_targets(table, result, transfer)
        provenances += transfer.provenances.values()
    doubts = [*Provenance.of_all(provenances).remarks(), *_doubts(request, result)]
    reproduction = Reproduction(
        about.name,
        about.source,
        not doubts,
        [*doubts, *about.remarks],
        [Row.of(line, column, table) for line in table.lines for column in line.figures],
        result.finished,
        result.out,
        result.tracking_uri,
        result.run_id,
    )
    return reproduction, table


def _doubts(request: TableRequest, result: SearchResult) -> Iterator[str]:
    if changes := [*request.changes()]:
        yield f"These are not the paper's settings: {', '.join(changes)}."
    if not request.has_the_papers_figures:
        yield f"The paper's data is {', '.join(request.as_published.settings.sources)}."
    if failed := [run for run in result.trials if run.error]:
        yield f"{len(failed)} of the {len(result.trials)} runs failed, and are left out. {failed[0].error}"
    if not result.finished:
        yield "The search stopped early, so runs are missing. The same command goes on from here."


def _with_targets(table: Table, result: SearchResult, transfer: Transfer) -> Table:
    by_key = {(run.role, run.number): run for run in (*result.baselines, *result.trials)}
    keys = [*dict.fromkeys(run.key for line in table.lines for run in line.group.runs)]
    scored = dict(zip(keys, transfer.accuracies([by_key[key] for key in keys]), strict=True))

    def with_targets(line: Line) -> Line:
        by_seed = [scored[run.key] for run in line.group.runs]
        columns = {name: [each[name] for each in by_seed] for name in by_seed[0]}
        if len(columns) > 1:
            columns["average of the targets"] = [fmean(each.values()) for each in by_seed]
        targets = {
            f"{name} as a target" if name in line.figures else name: Figures(spread(each), None, None, None, None, None)
            for name, each in columns.items()
        }
        return replace(line, figures=line.figures | targets)

    return replace(table, lines=[*map(with_targets, table.lines)])
