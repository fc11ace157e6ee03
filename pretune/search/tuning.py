"""Ray Tune, wired to the ledger. Every start is a fresh Tuner: its own restore forgets ASHA and cannot extend."""

import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray
from ray import cloudpickle, tune
from ray.exceptions import RayTaskError
from ray.tune.search import Searcher

from pretune.backbone.text_tower import TextTower
from pretune.errors import cause_of
from pretune.search.asha import Asha
from pretune.search.interrupts import deferred_interrupts
from pretune.search.ledger import Ledger
from pretune.search.preparation import Tasks
from pretune.search.records import Record
from pretune.search.resources import allocate
from pretune.search.rungs import rung_epochs
from pretune.search.settings import Settings
from pretune.search.spec import Spec
from pretune.search.worker import Report, Worker


def run_trials(ledger: Ledger, tasks: Tasks, tower: TextTower, spec: Spec, *, sampling: bool) -> None:
    """Run all that the ledger has left on the Ray that is connected."""
    settings = spec.settings
    workload = settings if sampling else replace(settings, sampler="grid", trials=ledger.remaining)
    share = allocate(workload, [node["Resources"] for node in ray.nodes() if node["Alive"]])
    worker = tune.with_parameters(
        Worker, tasks=tasks, tower=tower, plugins=spec.plugins, threads=max(1, int(share.cpu))
    )
    running: dict[str, Record] = {}
    with tempfile.TemporaryDirectory(prefix="pretune-") as scratch, deferred_interrupts() as safe_point:
        tune.Tuner(
            tune.with_resources(worker, {"cpu": share.cpu, "gpu": share.gpu}),
            tune_config=tune.TuneConfig(
                search_alg=_Proposals(ledger, running, settings),
                scheduler=Asha(settings, ledger.finished),
                num_samples=ledger.remaining,
                max_concurrent_trials=share.concurrency,
                reuse_actors=True,
                trial_dirname_creator=lambda trial: str(trial.trial_id),
            ),
            run_config=tune.RunConfig(
                name="trials",
                storage_path=scratch,
                callbacks=[_Reports(ledger, running, safe_point)],
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
                verbose=0,
            ),
        ).fit()


class _Unpickled:
    """Tune pickles its searcher and callbacks for a restore that never comes. These hold the live ledger."""

    def __getstate__(self) -> dict[str, Any]:
        return {}


class _Proposals(_Unpickled, Searcher):
    def __init__(self, ledger: Ledger, running: dict[str, Record], settings: Settings) -> None:
        super().__init__(metric="objective", mode="max")
        self._ledger, self._running, self._settings = ledger, running, settings

    def suggest(self, trial_id: str) -> Any:
        record = self._ledger.start_next()
        if record is None:
            return Searcher.FINISHED
        self._running[trial_id] = record
        draw = self._settings.draw_of(record.shots, record.draw)
        panel = {
            "params": record.params,
            "seed": record.seed,
            "fold_seed": draw.seed if self._settings.select_on == "base_folds" else None,
            "whole": record.proposer is None,  # a sampled trial is refitted only if it wins
        }
        return {"draw": [*draw], "rungs": rung_epochs(record, self._settings), "panel": panel}

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        """`_Reports` has told the ledger by now."""

    def save(self, checkpoint_path: str) -> None:
        """The records are the state."""

    def save_to_dir(self, checkpoint_dir: str, session_str: str = "default") -> None:
        """The records are the state."""


class _Reports(_Unpickled, tune.Callback):
    def __init__(self, ledger: Ledger, running: dict[str, Record], safe_point: Callable[[], None]) -> None:
        self._ledger, self._running, self._safe_point = ledger, running, safe_point

    def on_step_end(self, iteration: int, trials: list[Any], **info: Any) -> None:
        self._safe_point()

    def on_trial_result(
        self, iteration: int, trials: list[Any], trial: Any, result: dict[str, Any], **info: Any
    ) -> None:
        report: Report = result.pop("report")  # or Tune would keep every prompt in memory
        record = self._running[trial.trial_id]
        if report.point:
            record.curve.append(report.point)
        if not result["done"]:
            self._ledger.progress(record)
            return
        del self._running[trial.trial_id]
        record.error = report.error
        if report.error:
            self._ledger.finish(record, "failed", {})
        else:
            # Tune marks a report as done both when the worker says so and when ASHA stops the trial.
            stopped_early = record.epochs < record.params.get("epochs", 0)
            self._ledger.finish(record, "pruned" if stopped_early else "complete", report.products)

    def on_trial_error(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        if record := self._running.pop(trial.trial_id, None):
            # Tune's own `get_pickled_error` looks in its storage, where the file has not been copied yet.
            file = trial.pickled_error_file
            error = cloudpickle.loads(Path(file).read_bytes()) if file else None
            if isinstance(error, RayTaskError):
                record.error = f"{type(error.cause).__name__}: {cause_of(error.cause)}."
            else:
                record.error = "The worker process died. If it ran out of memory, lower concurrency."
            self._ledger.finish(record, "failed", {})
