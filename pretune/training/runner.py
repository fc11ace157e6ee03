"""One run, an epoch at a time."""

import time
from dataclasses import replace
from functools import cached_property

from pretune.results import DivergedError
from pretune.training.cost import cost_refusal
from pretune.training.execution import Assignment, EpochReport, Workload
from pretune.training.group import TrainerGroup
from pretune.training.sharing import Work

# A checkpoint is sent at the end of an epoch, at most so often and at most at this rate.
CHECKPOINT_SECONDS = 2
_CHECKPOINT_BYTES_A_SECOND = 1_000_000


class Runner:
    """Turns an assignment into reports. The workload's tower must be on the device to train on."""

    def __init__(self, run: Assignment, workload: Workload, checkpoint: bytes | None) -> None:
        self._run, self._workload, self._checkpoint = run, workload, checkpoint
        self._note: str | None = None
        self._checkpointed = time.monotonic()

    def epoch(self, *, pruned: bool = False) -> Work[EpochReport]:
        """Train an epoch. If the run is `pruned`, only score it as it stands, in a last report."""
        try:
            report = EpochReport(results=self._group.results()) if pruned else (yield from self._epoch())
        except DivergedError as error:
            # Any other error may have left the process unsound, which is for the executor to handle.
            report = EpochReport(error=str(error), failure="diverged")
        note, self._note = self._note, None
        return replace(report, note=note)

    def is_urgent(self, report: EpochReport) -> bool:
        """Tell whether the queue must hear a report before the run goes on."""
        return not report.point or report.is_last or bool(report.checkpoint) or report.point.epoch in self._run.rungs

    def _epoch(self) -> Work[EpochReport]:
        if self._run.max_gflops and (refusal := cost_refusal(self._group.cost, self._run.max_gflops)):
            return EpochReport(error=refusal, failure="too_costly")
        point = yield from self._group.advancing(self._run.rungs, shares=self._run.shares)
        if self._group.finished:
            return EpochReport(point, self._group.results())
        # Never at a rung, or a trial that was pruned there could go on.
        if not self._run.resumable or point.epoch in self._run.rungs or not self._is_checkpoint_due:
            return EpochReport(point)
        self._checkpointed = time.monotonic()
        return EpochReport(point, checkpoint=self._group.checkpoint())

    @property
    def _is_checkpoint_due(self) -> bool:
        seconds = max(CHECKPOINT_SECONDS, self._group.checkpoint_bytes / _CHECKPOINT_BYTES_A_SECOND)
        return time.monotonic() - self._checkpointed >= seconds

    @cached_property
    def _group(self) -> TrainerGroup:
        group = self._new_group()
        if self._checkpoint:
            try:
                group.restore(self._checkpoint)
            except Exception as error:  # starting over gives the same result, whatever is wrong with the file
                self._note = f"Its checkpoint cannot be loaded ({type(error).__name__}), so it starts over."
                return self._new_group()
        return group

    def _new_group(self) -> TrainerGroup:
        run, workload = self._run, self._workload
        tasks = workload.tasks[run.draw]
        fold_seed = run.draw.seed if any(task.validation.folds for task in tasks.values()) else None
        return TrainerGroup(
            run.params, tasks, workload.tower, run.seed, workload.registry, fold_seed=fold_seed, whole=run.whole
        )
