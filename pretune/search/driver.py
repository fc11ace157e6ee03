"""The one flow: open, prepare, and do the stages that are owed. A training is a search with one run and no manifest."""

import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from pretune.cache import cache_in_use
from pretune.cluster.connecting import check_address
from pretune.cluster.executor import RayExecutor
from pretune.config.definition import Definition
from pretune.config.keys import apart_from
from pretune.config.settings import is_search_only
from pretune.decision.plan import owed, runs_left
from pretune.decision.reuse import Donors
from pretune.decision.search import Search
from pretune.decision.tally import Tally, tally_of
from pretune.errors import InputError, cause_of, naming_a_full_disk
from pretune.kinds import spell
from pretune.model.prompt import Prompt
from pretune.observer import Observer
from pretune.ownership import Receipt
from pretune.paths import user_path
from pretune.results import PROMPT_FILE, DivergedError, FullResult, Result
from pretune.search.opening import admitted, entered, foreseen, is_winner_damaged
from pretune.search.preparation import Inputs, announce_device
from pretune.search.queue import SearchQueue
from pretune.search.views import RunResult, SearchResult
from pretune.search.workshop import Workshop
from pretune.store.folder import LOG_FILE, RECORD_FILE, SearchFolder, check_outside_runs, parse_run, run_json
from pretune.store.remote import Place
from pretune.store.run import Run, subject
from pretune.tracking.runs import create_run, describe, log_run, send_files
from pretune.tracking.store import (
    Store,
    check_own_store,
    connect,
    destination,
    folder_uri,
    mend_own_store,
    named_uri,
    without_password,
)
from pretune.tracking.tracker import BufferedTracker
from pretune.training.averaging import averaged_result
from pretune.training.execution import Assignment, Executor, RunFailure
from pretune.training.task import Task
from pretune.training.workers import InProcessExecutor


def search(
    definition: Definition,
    out: Path | None,
    tracking_uri: str | None,
    observer: Observer,
    address: str | None = None,
    executor: Executor | None = None,
) -> SearchResult:
    """Do whatever a folder still owes to a definition, on Ray unless another `executor` is given.

    Ray is not needed until the data and the backbone have proved good.
    """
    started, tracking_uri = time.monotonic(), named_uri(tracking_uri)
    path = user_path(out or definition.default_folder())
    place = Place.latest(definition.settings, path)
    place.folder.check_unused()
    definition, is_resumed = admitted(place, definition), bool(place.manifest())
    tracker = _checked_tracker(definition, path, tracking_uri, address, observer)
    inputs = Inputs(definition, observer, place.listings())
    ray = RayExecutor(inputs.definition, address, path / LOG_FILE, observer)

    with naming_a_full_disk(path, "Finished trials are saved."), place.folder.locked(), cache_in_use(), ray:
        place, begun = entered(Place.latest(definition.settings, path), inputs, observer)
        if not tracking_uri:
            mend_own_store(path, observer.note)
        inputs.serve(begun)
        workshop = Workshop(inputs, observer, executor or ray, ray if ray.encodes else None)
        begun = workshop.in_one_precision(begun)
        donors, tally = _tallied(begun, observer)
        if is_resumed or not definition.settings.validation.makes_classifier:  # whose first search is all new
            observer.stage(str(tally))
        workshop.encode(begun.settings.draws)
        # Only now, so that a start that was given up during the long encoding binds nobody.
        place.save(begun.manifest, begun.listings)
        keepers = [place.storage.send] if place.storage else []
        watchers = [observer.update, tracker.update]
        queue = SearchQueue(
            begun, inputs.fill, keepers, watchers, observer.note, started, donors, inputs.first.seconds_in_tower
        )
        observer.begin(queue.search)
        with tracker.following(lambda: queue.search) as open_mlflow:
            _run(queue, workshop, observer, open_mlflow)
        _note_extent(begun, queue, observer, is_resumed=is_resumed)
        ended = queue.search
        if runs_left(ended)["trial"] and not ended.settings.is_grid and not queue.sampling.remaining:
            ended = ended.with_manifest(replace(ended.manifest, is_sampler_spent=True))
            place.save(ended.manifest, {})
        if is_winner_damaged(ended):
            raise InputError(f"The winner's prompt in {path} is damaged. The same command trains that run again.")
    return SearchResult.of(ended, tracker, tally)


def foresee(definition: Definition, out: Path, observer: Observer) -> Tally:
    """Refuse what `search` would, and count what it would do. This reads the data and the model, and writes nothing."""
    place = Place.latest(definition.settings, user_path(out), in_storage=False)
    inputs = Inputs(admitted(place, definition), observer, place.listings())
    _, begun = foreseen(place, inputs, observer)
    begun = Workshop(inputs, observer, InProcessExecutor(gpu=False)).in_one_precision(begun)
    return _tallied(begun, observer)[1]


def _tallied(search: Search, observer: Observer) -> tuple[Donors, Tally]:
    donors = Donors(search)
    for remark in donors.remarks():
        observer.note(remark)
    return donors, tally_of(search, donors)


def train(definition: Definition, out: Path | None, tracking_uri: str | None, observer: Observer) -> RunResult:
    """Train one configuration in this process. It replaces an earlier one in its folder, and any failure is raised."""
    method = definition.registry.configure(definition.space.fixed)["method"]
    folder = TrainingFolder.checked(user_path(out or replace(definition, name=method).default_folder()))
    store, experiment = None, definition.settings.experiment
    if tracking_uri:
        observer.stage(destination(tracking_uri, experiment))
        store = connect(tracking_uri, experiment)
    announce_device(definition.settings, observer)
    inputs = Inputs(definition, observer)
    workshop = Workshop(inputs, observer, InProcessExecutor(gpu=definition.settings.may_use_gpu))
    begun = Search(folder, inputs.manifest(), [], registry=definition.registry, is_a_search=False)
    begun = workshop.in_one_precision(begun)

    with naming_a_full_disk(folder.path, "Any earlier prompt there is whole."), folder.locked(), cache_in_use():
        queue = TrainingQueue(begun, inputs.fill, [], [observer.update], observer.note)
        _run(queue, workshop, observer)
    [run] = queue.finished
    run_id = _logged(store, queue.search, run, observer) if store else None
    return RunResult.of(run, folder, lambda *_: run_id)


def averaged(definitions: list[Definition], prompts: list[Prompt], observer: Observer) -> Result:
    """Score the ensemble of some trainings on one draw, each of which comes with the prompt that it gave."""
    tasks: list[Task] = []
    with cache_in_use():
        for definition in definitions:
            inputs = Inputs(definition, observer).first
            [drawn] = inputs.tasks(definition.settings.draws).values()
            tasks += drawn.values()
        tower = inputs.backbone.text.to(inputs.compute)
        return averaged_result([*zip(prompts, tasks, strict=True)], tower, definitions[0].registry)


def _run(
    queue: SearchQueue, workshop: Workshop, observer: Observer, open_mlflow: Callable[[], None] = lambda: None
) -> None:
    """A classifier's untrained runs wait for neither Ray nor MLflow."""
    for stage in queue.stages():
        if not stage.is_untrained:
            open_mlflow()
        if stage.title:
            observer.stage(stage.title)
        workshop.do(stage, queue)
        if stage.is_untrained and queue.search.best and runs_left(queue.search)["trial"]:
            observer.stage("A classifier is ready to use. Stopping from here on leaves the best so far.")


def _checked_tracker(
    definition: Definition, path: Path, tracking_uri: str | None, address: str | None, observer: Observer
) -> BufferedTracker:
    """Refuse a store, a cluster or a device that cannot be used, before anything slow is loaded."""
    if not tracking_uri:
        check_own_store("pretune search", path)
    if address:
        check_address(address)
    else:
        announce_device(definition.settings, observer)
    uri, experiment = (tracking_uri, definition.settings.experiment) if tracking_uri else (folder_uri(path), None)
    observer.stage(destination(uri, experiment))
    tracker = BufferedTracker(uri, experiment, observer)
    if tracking_uri:
        tracker.connect()
    return tracker


def _note_extent(begun: Search, queue: SearchQueue, observer: Observer, *, is_resumed: bool) -> None:
    settings = begun.settings
    extent = "equal_time" if settings.equal_time else "--time" if settings.time else "--trials"
    if queue.search.is_settled:  # which its summary says
        return
    if not owed(begun):
        more = "" if settings.is_grid else f" A larger {extent} extends the search."
        observer.note(f"{begun.folder.path} already holds every trial asked for.{more}")
    for given in queue.sampling.unrun if is_resumed and not (settings.rows or settings.time) else ():
        observer.note(f"No trial is left for the enqueued {spell([given])[1:-1]}. Raise {extent}.")


def _logged(store: Store, training: Search, run: Run, observer: Observer) -> str | None:
    manifest, run_id = training.manifest, None
    settings = {key: value for key, value in manifest.shaping_settings.items() if not is_search_only(key)}
    try:
        run_id = create_run(store, run, subject(run), {})
        describe(store, run_id, manifest, apart_from(run.params, settings))
        files: dict[str, Any] = {"search.yaml": training.definition.as_document()}
        files[PROMPT_FILE] = training.folder.prompt_path(run)
        if not send_files(store, run_id, files):
            observer.note(
                f"MLflow's artifact store cannot be written ({store.file_faults[0]}), so it gets only the metrics. "
                f"The prompt is in {training.folder.path}."
            )
        log_run(store, run_id, run)
    except Exception as error:  # whatever MLflow raises, the result must still reach the user
        cause = without_password(cause_of(error))
        observer.note(f"MLflow failed ({cause}). The result is safe in {training.folder.path}.")
    return run_id


@dataclass(frozen=True)
class TrainingFolder(SearchFolder):
    """The folder of one training. It gets a record and a prompt only if that completes, and no manifest."""

    @classmethod
    def checked(cls, path: Path) -> Self:
        folder = cls(path)
        if folder.manifest():
            raise InputError(f"{path} holds a search, whose best prompt it stands for. Use another --out.")
        check_outside_runs(path)
        folder._receipt.check_files([PROMPT_FILE, RECORD_FILE])
        return folder

    def save(self, run: Run, results: Mapping[str, FullResult] = {}) -> None:
        if run.error:
            raise DivergedError(run.error)
        for result in results.values():
            assert result.prompt
            self._receipt.replace_files({PROMPT_FILE: result.prompt, RECORD_FILE: run_json(run)})

    @cached_property
    def _receipt(self) -> Receipt:
        return Receipt("train", self.path, recognise=_described_by_the_record)


class TrainingQueue(SearchQueue):
    """The queue of one training, which raises whatever breaks its run off."""

    def lose(self, assignment: Assignment, failure: RunFailure) -> None:
        assert failure.cause
        raise failure.cause


def _described_by_the_record(folder: Path) -> list[Path]:
    """Recognise a run that has no receipt. Its prompt has its record's parameters."""
    prompt, record_file = folder / PROMPT_FILE, folder / RECORD_FILE
    try:
        run = parse_run(record_file.read_bytes(), RECORD_FILE)
    except (InputError, OSError):
        return []
    if run.role != "train" or not run.result:
        return []
    with suppress(InputError):
        if Prompt.load(prompt).params == run.params | run.result.chosen:
            return [prompt, record_file]
    return [record_file]
