"""Ray Tune, wired to a queue. Every start is a fresh Tuner: its own restore forgets ASHA and cannot extend.

A trial of Tune's is a worker's lease: one run, or several that share passes and are replaced as they end.
Tune's checkpoints need a disk that all nodes share. Ours travel in the workers' reports, and the driver keeps them.
"""

import math
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from ray import cloudpickle, tune
from ray.air.execution._internal.actor_manager import RayActorManager
from ray.exceptions import RayActorError, RayTaskError
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from pretune.cluster.capacity import Capacity
from pretune.cluster.connecting import replaced
from pretune.cluster.executor import Share
from pretune.cluster.worker import DriverCache, Worker, failure_of
from pretune.errors import InputError
from pretune.process import UnwindError, deferred_interrupts
from pretune.training.execution import RunQueue, Workloads
from pretune.training.workers import Dispatcher, WorkerInstructions, WorkerLease, places_for

_SECONDS_TO_CLOSE = 15


def run_on_tune(queue: RunQueue, workloads: Workloads, capacity: Capacity, share: Share, *, needs_gpu: bool) -> None:
    """Run all that the queue has left on the Ray that is connected."""
    threads = max(1, int(share.cpu))
    worker = tune.with_parameters(
        Worker, workloads=workloads, threads=threads, cache=DriverCache.here(), needs_gpu=needs_gpu
    )
    places = min(places_for(each, "cuda" if share.gpu else "cpu") for each in workloads.values())
    dispatcher = Dispatcher(queue, capacity.slots(share), places, capacity.cards if share.gpu else 0)
    running: dict[str, WorkerLease] = {}
    with (
        tempfile.TemporaryDirectory(prefix="pretune-", ignore_cleanup_errors=True) as scratch,
        deferred_interrupts() as safe_point,
        _plain_errors(),
    ):
        tune.Tuner(
            tune.with_resources(worker, {"cpu": share.cpu, "gpu": share.gpu}),
            tune_config=tune.TuneConfig(
                search_alg=_Proposals(dispatcher, running, partial(capacity.openings, share)),
                scheduler=_NewestFirst(),  # type: ignore[no-untyped-call]
                num_samples=-1,
                max_concurrent_trials=dispatcher.limit,
                reuse_actors=True,
                trial_dirname_creator=lambda trial: str(trial.trial_id),
            ),
            run_config=tune.RunConfig(
                name="trials",
                storage_path=scratch,
                callbacks=[
                    _Reports(running, [_Closing(safe_point, dispatcher, running), partial(capacity.slots, share)])
                ],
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


class _Closing:
    """Holds an interrupt back until the runs in training have left checkpoints, unless an epoch takes too long."""

    def __init__(self, safe_point: Callable[[], None], dispatcher: Dispatcher, running: dict[str, WorkerLease]) -> None:
        self._safe_point, self._dispatcher, self._running = safe_point, dispatcher, running
        self._deadline = math.inf

    def __call__(self) -> None:
        try:
            self._safe_point()
        except UnwindError:
            self._dispatcher.is_closing = True
            self._deadline = min(self._deadline, time.monotonic() + _SECONDS_TO_CLOSE)
            if time.monotonic() > self._deadline or not any(lease.has_begun for lease in self._running.values()):
                raise


class _Unpickled:
    """Keeps the live queue out of Tune's pickles of its searcher, scheduler and callbacks, which are never restored."""

    def __getstate__(self) -> dict[str, Any]:
        return {}


class _Proposals(_Unpickled, Searcher):
    """Gives Tune the queue's next lease whenever there is room for it."""

    def __init__(self, dispatcher: Dispatcher, running: dict[str, WorkerLease], openings: Callable[[], int]) -> None:
        super().__init__(metric="done", mode="max")  # Tune insists on a metric, and only the queue compares runs
        self._dispatcher, self._running, self._openings = dispatcher, running, openings

    def suggest(self, trial_id: str) -> Any:
        lease = self._dispatcher.next_lease() if len(self._running) < self._openings() else None
        if lease is None:
            return None if self._running else Searcher.FINISHED  # one that is running may yet need another start
        self._running[trial_id] = lease
        return {"first": str(next(iter(lease.runs)))}  # for Ray's log

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        """`_Reports` tells the queue."""

    def save(self, checkpoint_path: str) -> None:
        """The records are the state."""

    def save_to_dir(self, checkpoint_dir: str, session_str: str = "default") -> None:
        """The records are the state."""


class _NewestFirst(FIFOScheduler):
    """It stops nothing: a lease ends when its last run does, and the queue's ASHA rule prunes those."""

    def choose_trial_to_run(self, tune_controller: Any) -> Any:
        """Give a free worker the newest trial, which has none yet.

        Ray would give it the oldest, and discard the worker that is starting for that one. When trials are shorter
        than a worker's start, no second worker would ever get to run.
        """
        return next((trial for trial in reversed(tune_controller.get_trials()) if trial.status == trial.PENDING), None)


class _Reports(_Unpickled, tune.Callback):
    """Passes the workers' news and deaths to their leases, and those leases' instructions back."""

    def __init__(self, running: dict[str, WorkerLease], checks: list[Callable[[], object]]) -> None:
        """The `checks` run between Tune's steps, and end the search by raising."""
        self._running, self._checks = running, checks

    def on_step_end(self, iteration: int, trials: list[Any], **info: Any) -> None:
        for check in self._checks:
            check()

    def on_trial_start(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        _send(trial, self._running[trial.trial_id].begin())

    def on_trial_result(
        self, iteration: int, trials: list[Any], trial: Any, result: dict[str, Any], **info: Any
    ) -> None:
        lease = self._running[trial.trial_id]
        _send(trial, lease.hear(result.pop("news")))  # or Tune would keep every prompt in memory
        if not lease.runs:
            del self._running[trial.trial_id]

    def on_trial_error(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        if lease := self._running.pop(trial.trial_id, None):
            # Tune's own `get_pickled_error` looks in its storage, where the file has not been copied yet.
            file = trial.pickled_error_file
            lease.lose(failure_of(cloudpickle.loads(Path(file).read_bytes()) if file else None))


def _send(trial: Any, instructions: WorkerInstructions) -> None:
    if instructions != WorkerInstructions():
        trial.temporary_state.ray_actor.order.remote(instructions)
