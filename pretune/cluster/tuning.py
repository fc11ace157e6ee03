"""Ray Tune, wired to the queue. Every start is a fresh Tuner: its own restore forgets ASHA and cannot extend.

Tune's checkpoints need a disk that all nodes share. Ours travel in the workers' reports, and the driver keeps them.
"""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ray import cloudpickle, tune
from ray.air.execution._internal.actor_manager import RayActorManager
from ray.exceptions import RayActorError, RayTaskError
from ray.tune.search import Searcher

from pretune.backbone.text_tower import TextTower
from pretune.cluster.asha import Asha
from pretune.cluster.capacity import Capacity
from pretune.cluster.failures import RunFailure
from pretune.cluster.gpu_share import measured_gpu_share
from pretune.cluster.ray_patches import replaced
from pretune.cluster.resources import most_at_once
from pretune.cluster.worker import Report, Worker
from pretune.config.settings import Settings
from pretune.config.spec import Spec
from pretune.errors import InputError
from pretune.interrupts import deferred_interrupts
from pretune.runs.records import Record
from pretune.runs.rungs import rung_epochs
from pretune.search.preparation import Tasks
from pretune.search.queue import SearchQueue


def run_trials(
    queue: SearchQueue, tasks: Tasks, tower: TextTower, spec: Spec, capacity: Capacity, *, sampling: bool
) -> None:
    """Run all that the queue has left on the Ray that is connected."""
    settings = spec.settings
    # Sized for the whole search, so that every run of it has the same number of threads, however often it resumes.
    share = capacity.share(settings)
    if settings.pack and share.gpu:
        share = capacity.share(replace(settings, gpu=measured_gpu_share(spec, tasks, tower) or share.gpu))
    workload = settings if sampling else replace(settings, sampler="grid", trials=queue.remaining)
    worker = tune.with_parameters(
        Worker, tasks=tasks, tower=tower, plugins=spec.plugins, threads=max(1, int(share.cpu)), settings=settings
    )
    running: dict[str, Record] = {}
    with (
        tempfile.TemporaryDirectory(prefix="pretune-") as scratch,
        deferred_interrupts() as safe_point,
        _plain_errors(),
    ):
        tune.Tuner(
            tune.with_resources(worker, {"cpu": share.cpu, "gpu": share.gpu}),
            tune_config=tune.TuneConfig(
                search_alg=_Proposals(queue, running, settings, partial(capacity.openings, share)),
                scheduler=Asha(settings, queue.records),
                num_samples=-1,
                max_concurrent_trials=most_at_once(workload),
                reuse_actors=True,
                trial_dirname_creator=lambda trial: str(trial.trial_id),
            ),
            run_config=tune.RunConfig(
                name="trials",
                storage_path=scratch,
                callbacks=[_Reports(queue, running, [safe_point, partial(capacity.slots, share)])],
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
                verbose=0,
            ),
        ).fit()


@contextmanager
def _plain_errors() -> Iterator[None]:
    """Tune would end the search when Ray's memory monitor kills a worker, and wraps what our callbacks raise."""
    task_failed = RayActorManager._actor_task_failed

    def as_a_death(manager: RayActorManager, tracked_actor_task: Any, exception: Exception) -> None:
        known = isinstance(exception, RayActorError | RayTaskError)
        task_failed(manager, tracked_actor_task, exception if known else RayActorError(error_msg=str(exception)))

    try:
        with replaced(RayActorManager, "_actor_task_failed", as_a_death):
            yield
    except tune.TuneError as error:
        if isinstance(error.__context__, OSError | InputError):
            raise error.__context__ from None
        raise


class _Unpickled:
    """Tune pickles its searcher and callbacks for a restore that never comes. These hold the live queue."""

    def __getstate__(self) -> dict[str, Any]:
        return {}


class _Proposals(_Unpickled, Searcher):
    def __init__(
        self, queue: SearchQueue, running: dict[str, Record], settings: Settings, openings: Callable[[], int]
    ) -> None:
        super().__init__(metric="objective", mode="max")
        self._queue, self._running, self._settings, self._openings = queue, running, settings, openings

    def suggest(self, trial_id: str) -> Any:
        if len(self._running) >= self._openings() or not (record := self._queue.start_next()):
            return None if self._running else Searcher.FINISHED  # one that is running may yet need another start
        self._running[trial_id] = record
        draw = self._settings.draw_of(record.shots, record.draw)
        group = {
            "params": record.params,
            "seed": record.seed,
            "fold_seed": draw.seed if self._settings.select_on == "base_folds" else None,
            "whole": record.proposer is None,  # a sampled trial is refitted only if it wins
        }
        return {"number": record.number, "draw": [*draw], "rungs": rung_epochs(record, self._settings), "group": group}

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        """`_Reports` tells the queue."""

    def save(self, checkpoint_path: str) -> None:
        """The records are the state."""

    def save_to_dir(self, checkpoint_dir: str, session_str: str = "default") -> None:
        """The records are the state."""


class _Reports(_Unpickled, tune.Callback):
    def __init__(self, queue: SearchQueue, running: dict[str, Record], checks: list[Callable[[], object]]) -> None:
        """The `checks` run between Tune's steps, and end the search by raising."""
        self._queue, self._running, self._checks = queue, running, checks

    def on_step_end(self, iteration: int, trials: list[Any], **info: Any) -> None:
        for check in self._checks:
            check()

    def on_trial_start(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        if checkpoint := self._queue.checkpoint_of(self._running[trial.trial_id]):
            trial.temporary_state.ray_actor.resume.remote(checkpoint)  # before the first step, which Tune asks for next

    def on_trial_result(
        self, iteration: int, trials: list[Any], trial: Any, result: dict[str, Any], **info: Any
    ) -> None:
        report: Report = result.pop("report")  # or Tune would keep every prompt in memory
        record = self._running[trial.trial_id]
        if report.point:
            self._queue.progress(record, report.point, report.checkpoint)
        if not result["done"]:
            return
        del self._running[trial.trial_id]
        if report.error:
            self._queue.finish(replace(record, error=report.error), "failed", {})
        else:
            # Tune marks a report as done both when the worker says so and when ASHA stops the trial.
            stopped_early = record.epochs < record.params.get("epochs", 0)
            self._queue.finish(record, "pruned" if stopped_early else "complete", report.products)

    def on_trial_error(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        if record := self._running.pop(trial.trial_id, None):
            # Tune's own `get_pickled_error` looks in its storage, where the file has not been copied yet.
            file = trial.pickled_error_file
            self._queue.lose(record, RunFailure.of(cloudpickle.loads(Path(file).read_bytes()) if file else None))
