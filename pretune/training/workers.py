"""Which runs train together, and the worker's side of that. Every executor drives this, so their results are equal."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

from pretune.results import DivergedError, EpochScore, mean_result
from pretune.training.averaging import averaged_result
from pretune.training.execution import (
    Assignment,
    EpochReport,
    Reports,
    RunFailure,
    RunKey,
    RunQueue,
    Workload,
    Workloads,
    all_placed,
)
from pretune.training.group import TrainerGroup
from pretune.training.sharing import SharedPasses, Step, Work
from pretune.training.task import cost_refusal

# A checkpoint is sent at the end of an epoch, at most so often and at most at this rate, but at least once a minute.
CHECKPOINT_SECONDS, _MOST_SECONDS_LOST = 2, 60
_CHECKPOINT_BYTES_A_SECOND = 1_000_000

# On a CPU, a pass of so many tokens keeps the cores busy, and more would only cost memory.
_CPU_TOKENS = 320
MOST_PLACES = {"cpu": 4, "cuda": 16}
# About: a name's tokens with the full stop and the end, and a context with the start.
_TOKENS_A_CLASS, _SHARED_TOKENS = 4, 9


class Runner:
    """Turns an assignment into reports. The workloads' towers must be on the device to train on."""

    def __init__(self, run: Assignment, workloads: Workloads, checkpoint: bytes | None) -> None:
        self._run, self._workloads, self._checkpoint = run, workloads, checkpoint
        self._workload = workloads[run.variant]
        self._note: str | None = None
        self._checkpointed = time.monotonic()
        self.is_leaving = False
        """If so, its next checkpoint is due at once."""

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

    def _averaged(self) -> EpochReport:
        run, results = self._run, {}
        for name in run.members[0].prompts:
            members = [
                (each.prompts[name], self._workloads[each.variant].tasks[run.draw][name]) for each in run.members
            ]
            own = [each.results[name] for each in run.members]
            results[name] = replace(
                averaged_result(members, self._workload.tower, self._workload.registry),
                trainable_parameters=sum(each.trainable_parameters for each in own),
                views=max(each.views for each in own),
            )
        costliest = max((each.cost for each in results.values() if each.cost), key=lambda cost: cost.flops)
        if run.max_gflops and (refusal := cost_refusal(costliest, run.max_gflops)):
            return EpochReport(error=refusal, failure="too_costly")
        mean = mean_result([*results.values()])
        return EpochReport(EpochScore(0, None, mean.val, mean.objective), results)

    def _epoch(self) -> Work[EpochReport]:
        if self._run.members:
            return self._averaged()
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
        return self.is_leaving or time.monotonic() - self._checkpointed >= min(seconds, _MOST_SECONDS_LOST)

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
        tasks = {name: workload.tasks[run.draw][name] for name in run.by_data or workload.tasks[run.draw]}
        has_folds = any(task.validation.folds for task in tasks.values()) and not run.skips_folds
        return TrainerGroup(
            run.params,
            tasks,
            workload.tower,
            run.seed,
            workload.registry,
            fold_seed=run.draw.seed if has_folds else None,
            whole=run.whole,
            by_data=run.by_data or {},
        )


def places_for(workload: Workload, device: str) -> int:
    """Return how many runs it pays to train together. A GPU's worker cuts their passes to fit its card."""
    if device == "cuda":
        return MOST_PLACES[device]
    tower, tasks = workload.tower, next(iter(workload.tasks.values())).values()
    classes = max(task.classes.base_count for task in tasks)
    tokens = _SHARED_TOKENS + classes * _TOKENS_A_CLASS if tower.causal else classes * tower.tokenizer.positions
    if any(task.is_pooled for task in tasks):
        return 1  # a cross-validated run's own trainers fill the pass
    return max(1, min(_CPU_TOKENS // tokens, MOST_PLACES[device]))


@dataclass(frozen=True)
class WorkerInstructions:
    """What a worker is to do before its next step."""

    prune: list[RunKey] = field(default_factory=list)
    add: list[tuple[Assignment, bytes | None]] = field(default_factory=list)
    """Each with any checkpoint."""
    leave: bool = False
    """Whether each run is to stop at a checkpoint, as soon as it can."""


class Dispatcher:
    """Begins a lease for each worker, and keeps all of them within the queue's limit."""

    def __init__(self, queue: RunQueue, workers: int, most_places: int, cards: int = 0) -> None:
        """Runs share passes only as far as there are more of them than workers."""
        self.queue, self.limit = queue, queue.most_at_once(cards)
        self.places = min(most_places, math.ceil(self.limit / max(1, workers)))
        self.running = 0
        self.is_closing = False
        """If so, nothing more starts, and the runs in training leave checkpoints."""
        self._held: Assignment | None = None
        """A run that must train alone, and waits for a lease to end."""

    def next_lease(self) -> "WorkerLease | None":
        if self.is_closing:
            return None
        run, self._held = self._held or self._start_next(), None
        return WorkerLease(self, run) if run else None

    def companion(self) -> Assignment | None:
        """Return the next run, if it can join a lease."""
        run = None if self._held or self.is_closing else self._start_next()
        if run and not run.shares:
            self._held = run
            return None
        return run

    def _start_next(self) -> Assignment | None:
        run = self.queue.start_next() if self.running < self.limit else None
        self.running += run is not None
        return run and replace(run, shares=run.shares and self.places > 1)


class WorkerLease:
    """The runs of one worker, from its first until none is left."""

    def __init__(self, dispatcher: Dispatcher, first: Assignment) -> None:
        self._dispatcher, self._queue, self._first = dispatcher, dispatcher.queue, first
        self.runs = {first.key: first}
        self.has_begun = False
        self._is_leaving = False

    def begin(self) -> WorkerInstructions:
        """Companions are taken only now, so that none waits for a worker that is yet to come."""
        self.has_begun = True
        return WorkerInstructions(add=[(self._first, self._queue.checkpoint_of(self._first)), *self._companions()])

    def hear(self, news: Reports) -> WorkerInstructions:
        pruned = []
        for key, report in news:
            self._queue.report(self.runs[key], report)
            if report.is_last or (self._is_leaving and report.checkpoint):
                self._leave(key)
            elif report.point and not self._queue.goes_on(self.runs[key], report.point):
                pruned.append(key)
        self._is_leaving = self._dispatcher.is_closing
        return WorkerInstructions(pruned, [*self._companions()] if self.runs else [], self._is_leaving)

    def lose(self, failure: RunFailure) -> None:
        """Of several runs, any may have been the cause. So each gets another try, in which it trains alone."""
        if len(self.runs) > 1:
            if failure.may_pass:  # which mostly means too little memory for so many
                self._dispatcher.places = max(1, len(self.runs) // 2)
            failure = replace(failure, may_pass=True)
        for key in [*reversed(self.runs)]:
            self._queue.lose(self._leave(key), failure)

    def _companions(self) -> Iterator[tuple[Assignment, bytes | None]]:
        while self._first.shares and len(self.runs) < self._dispatcher.places and (run := self._dispatcher.companion()):
            self.runs[run.key] = run
            yield run, self._queue.checkpoint_of(run)

    def _leave(self, key: RunKey) -> Assignment:
        self._dispatcher.running -= 1
        return self.runs.pop(key)


@dataclass
class _Member:
    """A run, and where it stands."""

    runner: Runner
    backbone: str | None
    patience: float
    is_pruned: bool = False
    epoch: Work[EpochReport] | None = None
    waiting: list[Step] = field(default_factory=list)
    seconds: float = 0.0
    """Since its latest report."""

    @property
    def tokens(self) -> int:
        return sum(len(step.chunk.frozen) for step in self.waiting)


class WorkerRuns:
    """Its runs need not be at the same epoch, so one can join whenever another has left."""

    def __init__(self, workloads: Workloads) -> None:
        """Their towers must be on the device to train on."""
        self._workloads = workloads
        self._passes = {variant.backbone: SharedPasses(each.tower) for variant, each in workloads.items()}
        self._members: dict[RunKey, _Member] = {}

    def __len__(self) -> int:
        return len(self._members)

    def step(self, instructions: WorkerInstructions) -> Reports:
        """Train until some run's news cannot wait. The others are left waiting for the next pass."""
        for key in instructions.prune:
            self._members[key].is_pruned = True
        for run, checkpoint in instructions.add:
            runner = Runner(run, self._workloads, checkpoint)
            self._members[run.key] = _Member(runner, run.variant.backbone, run.patience)
        for member in self._members.values():
            member.runner.is_leaving = instructions.leave
        news, due = Reports(), time.monotonic() + min(member.patience for member in self._members.values())
        while True:
            news += (latest := self._advance())
            if not latest:
                self._take_pass()
            elif time.monotonic() > due or any(self._members[key].runner.is_urgent(each) for key, each in latest):
                break
        for key, report in news:
            if report.is_last or (instructions.leave and report.checkpoint):
                del self._members[key]
        return news

    def _take_pass(self) -> None:
        """Each member is charged for a pass by its share of the tokens."""
        for backbone in dict.fromkeys(member.backbone for member in self._members.values()):
            members = [member for member in self._members.values() if member.backbone == backbone]
            start = time.perf_counter()
            self._passes[backbone].take([step for member in members for step in member.waiting])
            seconds_a_token = (time.perf_counter() - start) / sum(member.tokens for member in members)
            for member in members:
                member.seconds += member.tokens * seconds_a_token
                member.waiting = []

    def _advance(self) -> Reports:
        news = Reports()
        for key, member in self._members.items():
            member.epoch = member.epoch or member.runner.epoch(pruned=member.is_pruned)
            start = time.perf_counter()
            try:
                member.waiting = member.waiting or next(member.epoch)
                member.seconds += time.perf_counter() - start
            except StopIteration as end:
                news.append((key, replace(end.value, seconds=member.seconds + time.perf_counter() - start)))
                member.epoch, member.seconds = None, 0.0
        return news


class InProcessExecutor:
    """Trains here, as a single worker would."""

    def __init__(self, *, gpu: bool) -> None:
        self._gpu = gpu

    def run(self, queue: RunQueue, workloads: Workloads) -> None:
        workloads = all_placed(workloads, gpu=self._gpu)
        places = min(places_for(each, each.tower.compute.device) for each in workloads.values())
        dispatcher = Dispatcher(queue, 1, places)
        while lease := dispatcher.next_lease():
            _train(lease, WorkerRuns(workloads))


def _train(lease: WorkerLease, worker_runs: WorkerRuns) -> None:
    instructions = lease.begin()
    while lease.runs:
        try:
            news = worker_runs.step(instructions)
        except Exception as error:  # it ends this lease alone, as it would on a worker
            lease.lose(RunFailure.of(error))
            return
        instructions = lease.hear(news)
