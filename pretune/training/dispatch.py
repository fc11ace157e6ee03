"""Which of a queue's runs train together. A `WorkerLease` is the driver's side of a worker's `WorkerRuns`."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from pretune.backbone.compute import tokens_a_chunk
from pretune.training.execution import Assignment, Reports, RunKey, RunQueue, Workload
from pretune.training.failure import RunFailure

# On a CPU, a pass of so many tokens keeps the cores busy, and more would only cost memory.
_CPU_TOKENS = 320
_MOST_PLACES = {"cpu": 4, "cuda": 16}
# About: a name's tokens with the full stop and the end, and a context with the start.
_TOKENS_A_CLASS, _SHARED_TOKENS = 4, 9


def places_for(workload: Workload, device: str) -> int:
    """Return how many runs it pays to train in one pass."""
    tower, tasks = workload.tower, next(iter(workload.tasks.values())).values()
    classes = max(task.classes.base_count for task in tasks)
    tokens = _SHARED_TOKENS + classes * _TOKENS_A_CLASS if tower.causal else classes * tower.tokenizer.positions
    if device == "cpu" and any(task.is_pooled for task in tasks):
        return 1  # a cross-validated run's own trainers fill the pass
    room = _CPU_TOKENS if device == "cpu" else tokens_a_chunk(tower.width, tower.layers)
    return max(1, min(room // tokens, _MOST_PLACES[device]))


@dataclass(frozen=True)
class WorkerInstructions:
    """What a worker is to do before its next step."""

    prune: list[RunKey] = field(default_factory=list)
    add: list[tuple[Assignment, bytes | None]] = field(default_factory=list)
    """Each with any checkpoint."""


class Dispatcher:
    """Begins a lease for each worker, and keeps all of them within the queue's limit."""

    def __init__(self, queue: RunQueue, workers: int, most_places: int, cards: int = 0) -> None:
        """Runs share passes only as far as there are more of them than workers."""
        self.queue, self.limit = queue, queue.most_at_once(cards)
        self.places = min(most_places, math.ceil(self.limit / max(1, workers)))
        self.running = 0
        self._held: Assignment | None = None
        """A run that must train alone, and waits for a lease to end."""

    def next_lease(self) -> "WorkerLease | None":
        run, self._held = self._held or self._start_next(), None
        return WorkerLease(self, run) if run else None

    def companion(self) -> Assignment | None:
        """Return the next run, if it can join a lease."""
        run = None if self._held else self._start_next()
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

    def begin(self) -> WorkerInstructions:
        """Companions are taken only now, so that none waits for a worker that is yet to come."""
        return WorkerInstructions(add=[(self._first, self._queue.checkpoint_of(self._first)), *self._companions()])

    def hear(self, news: Reports) -> WorkerInstructions:
        pruned = []
        for key, report in news:
            self._queue.report(self.runs[key], report)
            if report.is_last:
                self._leave(key)
            elif report.point and not self._queue.goes_on(self.runs[key], report.point):
                pruned.append(key)
        return WorkerInstructions(pruned, [*self._companions()] if self.runs else [])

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
