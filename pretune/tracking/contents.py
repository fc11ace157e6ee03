"""Each run of a search is a child of the search's parent run.

Its `pretune.role` is `trial`, `baseline`, `candidate`, `confirmation`, `refit` or `probe`, and `pretune.number` counts
the runs of that role. `pretune.row` names its row, and `pretune.superseded` says whether the tables leave it out.
 `pretune.search` is its search's id, and `pretune.objective` is that search's objective. `pretune.space` is
the version of the space under which it started. The run with the best prompt has the tag `pretune.is_winner`.

Its parameters are those of its configuration, with its number of `shots` and the seed of its `draw`. MLflow's charts
hide a run that lacks a parameter. So a searched parameter that does not apply is logged as `n/a`. If it is a number, it
is logged as a blank, which is drawn at 0.

With several data sets, a child's scores and prompt on each one are a further run, whose role is `dataset`.
`pretune.dataset` names the data set, and `pretune.part_of` is the role of that child.

`pretune train` logs a single run with the role `train`, which appears when it ends. It is like a child, and also has a
parent's settings, versions and fingerprints.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Self

from pretune.config.space import Dimension, Range
from pretune.decision.search import Search
from pretune.results import EpochScore
from pretune.store.run import Run, label, settings_text
from pretune.tracking.parent import SEARCH_TAG
from pretune.tracking.runs import (
    LACKING_TAG,
    NAME_TAG,
    PARENT_TAG,
    STATUS,
    Reading,
    create_run,
    curve_readings,
    description_tags,
    end_run,
    final_readings,
    is_curve,
    log_batch,
    params_of,
    send_files,
    tags_of,
)
from pretune.tracking.store import Store

if TYPE_CHECKING:
    from mlflow.entities import Run as MlflowRun

SUPERSEDED_TAG, ROW_TAG = "pretune.superseded", "pretune.row"
_WINNER_TAG = "pretune.is_winner"
_WINNER_MARK = "★ winner: "

_LONGEST_NAME = 240  # MLflow's limit, less the winner's mark


@dataclass(frozen=True)
class Contents:
    """What a child should hold."""

    run: Run
    name: str
    params: dict[str, str]
    tags: dict[str, str]
    prompt: Path | None
    val_metric: str

    @property
    def curve(self) -> list[Reading]:
        return [*curve_readings(self.run.curve, self.val_metric)]


@dataclass
class Child:
    """Sends a run only what it lacks."""

    store: Store
    run_id: str
    status: str = "RUNNING"
    is_deleted: bool = False
    params: dict[str, str] = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)
    curve: set[Reading] = field(default_factory=set)
    """Forgotten once it has ended."""

    @classmethod
    def create(cls, store: Store, contents: Contents) -> Self:
        run_id = create_run(store, contents.run, contents.name, contents.tags)
        return cls(store, run_id, tags=contents.tags | {NAME_TAG: contents.name})

    @classmethod
    def found(cls, store: Store, run: "MlflowRun") -> Self:
        is_deleted = run.info.lifecycle_stage != "active"
        child = cls(store, run.info.run_id, run.info.status, is_deleted, dict(run.data.params), dict(run.data.tags))
        if not child.is_whole:
            for name in filter(is_curve, run.data.metrics):
                history = store.client.get_metric_history(child.run_id, name)
                child.curve.update(Reading(name, point.value, point.step) for point in history)
        return child

    @property
    def is_whole(self) -> bool:
        """Whether it needs nothing more of its record. One that the user has deleted is left alone."""
        return self.is_deleted or (self.status != "RUNNING" and self.tags.get("pretune.state") in STATUS)

    def contradicts(self, contents: Contents) -> bool:
        """Tell whether it holds what the record does not, as when a run has repeated some epochs otherwise."""
        run = contents.run
        if any(self.params.get(name, value) != value for name, value in params_of(run).items()):
            return True
        strays = self.curve.difference(contents.curve)
        return any(run.state != "running" or stray.step <= run.epochs for stray in strays)

    def advance(self, contents: Contents) -> None:
        """Bring a run that is training up to date, or end it."""
        run = contents.run
        with self._unless_deleted():
            if self.status != "RUNNING":
                self.store.client.update_run(self.run_id, "RUNNING")
                self.status = "RUNNING"
            self._send(contents)
            if run.state != "running":
                self.send_prompt(contents.prompt)
                end_run(self.store, self.run_id, run)
                self.status, self.curve = STATUS[run.state], set()

    @property
    def lacks_files(self) -> bool:
        return LACKING_TAG in self.tags and not self.is_deleted

    def send_prompt(self, prompt: Path | None) -> None:
        with self._unless_deleted():
            if prompt and not send_files(self.store, self.run_id, {prompt.name: prompt}):
                self.tags[LACKING_TAG] = "true"
            elif self.tags.pop(LACKING_TAG, None):
                self.store.client.delete_tag(self.run_id, LACKING_TAG)

    def interrupt(self, contents: Contents, when: float) -> None:
        with self._unless_deleted():
            self._send(contents)
            if self.status == "RUNNING":
                self.store.client.set_terminated(self.run_id, "KILLED", int(when * 1000))
                self.status = "KILLED"

    def lacks(self, params: Mapping[str, str], tags: Mapping[str, str]) -> bool:
        return not self.is_deleted and bool(params.keys() - self.params.keys() or tags.keys() - self.tags.keys())

    def supplement(self, params: Mapping[str, str], tags: Mapping[str, str]) -> None:
        """Give a run that has ended those that it lacks."""
        with self._unless_deleted():
            self._log({}, params, {name: value for name, value in tags.items() if name not in self.tags})

    def retag(self, tags: Mapping[str, str]) -> None:
        if not self.is_deleted and not tags.items() <= self.tags.items():
            with self._unless_deleted():
                self._log({}, {}, tags)

    def mark(self, verdict: Sequence[str]) -> None:
        """Only the winner gets the `verdict`. Keep any name or description that the user has given it."""
        if self.is_deleted or not (verdict or _WINNER_TAG in self.tags):
            return
        with self._unless_deleted():
            run = self.store.client.get_run(self.run_id)
            name, described = (
                (run.info.run_name or "").removeprefix(_WINNER_MARK),
                description_tags(verdict, run.data.tags),
            )
            if verdict:
                self._log({}, {}, {NAME_TAG: _WINNER_MARK + name, _WINNER_TAG: "true"} | described)
            else:
                self._log({}, {}, {NAME_TAG: name} | described)
                self.store.client.delete_tag(self.run_id, _WINNER_TAG)
                del self.tags[_WINNER_TAG]

    def _send(self, contents: Contents) -> None:
        """The time stamps come from the record, so that a request that arrives twice adds nothing."""
        run = contents.run
        points = [reading for reading in contents.curve if reading not in self.curve]
        readings = dict.fromkeys(points, run.started)
        if run.state != "running":
            readings |= dict.fromkeys(final_readings(run), run.ended)
        self._log(readings, contents.params, contents.tags | {NAME_TAG: contents.name})
        self.curve.update(points)

    def _log(self, readings: Mapping[Reading, float], params: Mapping[str, str], tags: Mapping[str, str]) -> None:
        params = {name: value for name, value in params.items() if name not in self.params}
        tags = {name: value for name, value in tags.items() if self.tags.get(name) != value}
        log_batch(self.store, self.run_id, readings, params, tags)
        self.params.update(params)
        self.tags.update(tags)

    @contextmanager
    def _unless_deleted(self) -> Iterator[None]:
        """The user may delete a run while it trains, and MLflow then refuses whatever is sent to it."""
        from mlflow.exceptions import MlflowException

        try:
            yield
        except MlflowException as error:
            is_refusal = error.error_code == "INVALID_PARAMETER_VALUE"
            self.is_deleted = is_refusal and self.store.client.get_run(self.run_id).info.lifecycle_stage != "active"
            if not self.is_deleted:
                raise


def contents_of(
    search: Search, parent_id: str, run: Run, dataset: str | None, *, is_interrupted: bool = False
) -> Contents:
    """With a `dataset`, return the record's part on that one."""
    state = "interrupted" if is_interrupted else run.state
    shown = _part(run, dataset) if dataset else run
    params = child_params(search, run)
    tags = tags_of(shown) | search_tags(search, run)
    tags |= {PARENT_TAG: parent_id, "pretune.number": str(run.number), "pretune.state": state}
    if dataset:
        params |= params_of(shown) | {"data": dataset}
        tags |= {"pretune.role": "dataset", "pretune.part_of": run.role, "pretune.dataset": dataset}
    name = _name(search, run, dataset, state)
    return Contents(shown, name, params, tags, search.folder.prompt_path(run, dataset), search.val_metric)


def child_params(search: Search, run: Run) -> dict[str, str]:
    draw = run.drawn
    idle = {name: _idle(dimension) for name, dimension in search.space.searched.items()}
    return idle | {"shots": str(draw.shots), "draw": str(draw.seed)} | params_of(run)


def search_tags(search: Search, run: Run) -> dict[str, str]:
    return {
        SEARCH_TAG: search.manifest.search_id,
        "pretune.select_on": search.settings.select_on,
        "pretune.objective": search.settings.objective,
        "pretune.space": str(run.space),
        SUPERSEDED_TAG: "false",
        **({ROW_TAG: run.row} if run.row else {}),
    }


def _part(run: Run, dataset: str) -> Run:
    result = run.datasets[dataset]
    curve = [EpochScore(run.epochs, None, result.val, result.objective)]
    return replace(run, params=run.params_on(dataset), results={dataset: result}, curve=curve, seconds=0)


def _name(search: Search, run: Run, dataset: str | None, state: str) -> str:
    parts = [label(run), f"on {dataset}" if dataset else ""]
    if state in ("pruned", "interrupted"):  # the UI draws a stopped run like a failed one
        parts.append(f"({state})")
    if not run.row and (run.role == "trial" or run.params["method"] == "zeroshot"):
        parts.append(settings_text(run.params, search.definition.varied))
    if run.role in ("trial", "probe") and isinstance(search.settings.shots, list):
        parts.append(f"shots={run.shots}")
    if run.role == "trial" and search.settings.seeds:
        parts.append(f"seed={run.seed}")
    return " ".join(filter(None, parts))[:_LONGEST_NAME]


def _idle(dimension: Dimension) -> str:
    """Return what stands for a searched parameter in a run to which it does not apply.

    MLflow's parallel coordinates hide a run that lacks a parameter, and on an axis of both numbers and words they
    hide whichever are fewer. A blank counts as a number there, and is drawn at 0.
    """
    numbers = isinstance(dimension, Range) or all(type(value) in (int, float) for value in dimension.values)
    return "" if numbers else "n/a"
