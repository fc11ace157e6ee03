"""One configuration, trained in this process."""

import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pretune.cache import cache_in_use
from pretune.config.keys import apart_from
from pretune.config.settings import SETTINGS, Settings
from pretune.config.spec import Spec
from pretune.errors import InputError, cause_of
from pretune.features.variant import UNVARIED
from pretune.model.saved import Prompt
from pretune.ownership import Receipt
from pretune.paths import user_path
from pretune.runs.folder import RECORD_FILE, SearchFolder, check_outside_runs, parse_record, record_json
from pretune.runs.naming import subject
from pretune.runs.observer import Observer
from pretune.runs.records import Record
from pretune.search.preparation import announce_device, load_inputs
from pretune.search.results import RunResult
from pretune.tracking.runs import create_run, describe, log_record
from pretune.tracking.store import connect, without_password
from pretune.training.execution import Assignment, EpochReport
from pretune.training.failure import RunFailure
from pretune.training.history import PROMPT_FILE, DivergedError, Point
from pretune.training.in_process import InProcessExecutor

_UNLOGGED = ("objective", "max_gflops", "sampler", "asha", "seeds")


class _OneRun:
    """A `RunQueue` of one run, which is saved only if it completes. Any failure is raised."""

    def __init__(self, record: Record, settings: Settings, receipt: Receipt, observer: Observer) -> None:
        self._record, self._settings, self._receipt, self._observer = record, settings, receipt, observer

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
            [product] = report.products.values()
            assert product.prompt
            self._receipt.replace_files({PROMPT_FILE: product.prompt, RECORD_FILE: record_json(self._record)})
        self._observer.update(self._record)

    def lose(self, run: Assignment, failure: RunFailure) -> None:
        assert failure.cause
        raise failure.cause


def train(spec: Spec, out: Path | None, tracking_uri: str | None, observer: Observer) -> RunResult:
    params = spec.registry.configure(spec.space.fixed)
    folder = SearchFolder(user_path(out or replace(spec, name=params["method"]).default_folder()))
    if folder.manifest():
        raise InputError(f"{folder.path} holds a search, whose best prompt it stands for. Use another --out.")
    check_outside_runs(folder.path)
    receipt = Receipt("train", folder.path, recognise=_described_by_the_record)
    receipt.check_files([PROMPT_FILE, RECORD_FILE])
    store = connect(tracking_uri) if tracking_uri else None
    announce_device(spec.settings, observer)
    inputs = load_inputs(spec, observer)
    params, [draw] = inputs.fill(params), spec.settings.draws

    record = Record("train", 0, params, spec.settings.seed_to_train_with, shots=draw.shots, draw=draw.seed)
    with folder.locked(), cache_in_use():
        workload = inputs.workload(inputs.tasks([draw]))
        observer.plan([], 1, [])
        queue = _OneRun(record, spec.settings, receipt, observer)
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


def _described_by_the_record(folder: Path) -> list[Path]:
    """Recognise a run that has no receipt, such as one of pretune 0.1.0. Its prompt has its record's parameters."""
    prompt, record_file = folder / PROMPT_FILE, folder / RECORD_FILE
    try:
        record = parse_record(record_file.read_bytes(), RECORD_FILE)
    except (InputError, OSError):
        return []
    if record.role != "train" or not record.outcome:
        return []
    with suppress(InputError):
        if Prompt.load(prompt).params == record.params | record.outcome.chosen:
            return [prompt, record_file]
    return [record_file]
