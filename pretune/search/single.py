"""One configuration, trained in this process."""

import time
from dataclasses import replace
from pathlib import Path

from pretune.cache import cache_in_use
from pretune.config.keys import apart_from
from pretune.config.settings import SETTINGS, Settings
from pretune.config.spec import Spec
from pretune.errors import InputError, cause_of
from pretune.features.variant import UNVARIED
from pretune.paths import user_path
from pretune.runs.folder import SearchFolder
from pretune.runs.naming import subject
from pretune.runs.observer import Observer
from pretune.runs.records import Record
from pretune.search.preparation import announce_device, load_inputs
from pretune.search.results import RunResult
from pretune.tracking.runs import create_run, describe, log_record
from pretune.tracking.store import connect, without_password
from pretune.training.execution import Assignment, EpochReport
from pretune.training.failure import RunFailure
from pretune.training.history import DivergedError, Point
from pretune.training.in_process import InProcessExecutor

_UNLOGGED = ("objective", "max_gflops", "sampler", "asha", "seeds")


class _OneRun:
    """A `RunQueue` of one run, which is saved only if it completes. Any failure is raised."""

    def __init__(self, record: Record, settings: Settings, folder: SearchFolder, observer: Observer) -> None:
        self._record, self._settings, self._folder, self._observer = record, settings, folder, observer

    def most_at_once(self, cards: int = 0) -> int:
        return 1

    def start_next(self) -> Assignment | None:
        record = self._record
        if record.started:
            return None
        record.started = time.time()
        self._observer.update(record)
        key, [draw] = (record.role, record.number), self._settings.draws
        return Assignment(key, record.params, record.seed, draw, on_folds=self._settings.on_folds)

    def checkpoint_of(self, run: Assignment) -> bytes | None:
        return None

    def goes_on(self, run: Assignment, point: Point) -> bool:
        return True

    def report(self, run: Assignment, report: EpochReport) -> None:
        if report.error:
            raise DivergedError(report.error)
        assert report.point
        self._record.add(report.point)
        self._record.seconds += report.seconds
        if report.products:
            self._record.end("complete", report.products)
            self._folder.save(self._record, report.products)
        self._observer.update(self._record)

    def lose(self, run: Assignment, failure: RunFailure) -> None:
        assert failure.cause
        raise failure.cause


def train(spec: Spec, out: Path | None, tracking_uri: str | None, observer: Observer) -> RunResult:
    params = spec.registry.configure(spec.space.fixed)
    folder = SearchFolder(user_path(out or replace(spec, name=params["method"]).default_folder()))
    if folder.manifest():
        raise InputError(f"{folder.path} holds a search, whose best prompt it stands for. Use another --out.")
    store = connect(tracking_uri) if tracking_uri else None
    announce_device(spec.settings, observer)
    inputs = load_inputs(spec, observer)
    params, [draw] = inputs.fill(params), spec.settings.draws

    record = Record("train", 0, params, spec.settings.seed_to_train_with, shots=draw.shots, draw=draw.seed)
    with folder.locked(), cache_in_use():
        workload = inputs.workload(inputs.tasks([draw]))
        observer.plan([], 1, [])
        queue = _OneRun(record, spec.settings, folder, observer)
        InProcessExecutor(gpu=spec.settings.may_use_gpu).run(queue, {UNVARIED: workload})

    run_id = None
    if store:
        settings = {
            key: value for key, value in spec.identity().items() if key in SETTINGS and not key.startswith(_UNLOGGED)
        }
        try:
            run_id = create_run(store, record, subject(record), {})
            describe(store, run_id, spec.as_document(), inputs.manifest(), apart_from(params, settings))
            log_record(store, run_id, record, folder.prompt_path(record))
        except Exception as error:  # whatever MLflow raises, the result must still reach the user
            observer.note(f"MLflow failed ({without_password(cause_of(error))}). The result is safe in {folder.path}.")
    return RunResult.of(record, folder, lambda *_: run_id)
