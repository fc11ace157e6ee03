"""One child run, and what MLflow already holds of it. MLflow can neither change a parameter nor take a point back."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Self

from pretune.store.run import Run
from pretune.tracking.runs import (
    NAME_TAG,
    STATUS,
    Reading,
    create_run,
    curve_readings,
    end_run,
    final_readings,
    is_curve,
    log_batch,
    params_of,
)
from pretune.tracking.store import Store

if TYPE_CHECKING:
    from mlflow.entities import Run as MlflowRun

_WINNER_TAG = "pretune.is_winner"
_WINNER_MARK = "★ winner: "


@dataclass(frozen=True)
class Contents:
    """What a child should hold."""

    run: Run
    """While it runs, with only the part of its curve that no restart will repeat."""
    name: str
    params: dict[str, str]
    tags: dict[str, str]
    prompt: Path | None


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

    def contradicts(self, run: Run) -> bool:
        """Tell whether it holds what the record does not, as it may when a run had to start over."""
        if any(self.params.get(name, value) != value for name, value in params_of(run).items()):
            return True
        strays = self.curve.difference(curve_readings(run.curve))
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
                end_run(self.store, self.run_id, run, contents.prompt)
                self.status, self.curve = STATUS[run.state], set()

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

    def mark(self, *, is_winner: bool) -> None:
        """Keep any name that the user has given it."""
        if self.is_deleted or is_winner == (_WINNER_TAG in self.tags):
            return
        with self._unless_deleted():
            name = (self.store.client.get_run(self.run_id).info.run_name or "").removeprefix(_WINNER_MARK)
            if is_winner:
                self._log({}, {}, {NAME_TAG: _WINNER_MARK + name, _WINNER_TAG: "true"})
            else:
                self._log({}, {}, {NAME_TAG: name})
                self.store.client.delete_tag(self.run_id, _WINNER_TAG)
                del self.tags[_WINNER_TAG]

    def _send(self, contents: Contents) -> None:
        """The time stamps come from the record, so that a request that arrives twice adds nothing."""
        run = contents.run
        points = [reading for reading in curve_readings(run.curve) if reading not in self.curve]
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
