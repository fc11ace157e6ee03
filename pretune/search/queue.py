"""The driver's book-keeping: what runs next, and who hears of it when a run ends."""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import count

from pretune.cluster.failures import ATTEMPTS, RunFailure
from pretune.config.spec import Spec
from pretune.prompts.methods import configure
from pretune.prompts.parameter import Params
from pretune.runs.folder import SearchFolder
from pretune.runs.naming import label
from pretune.runs.observer import Observer
from pretune.runs.records import Record, State
from pretune.search.study import Study
from pretune.seeds import derive_seed
from pretune.training.history import Point, Product

FAILURES_TO_GIVE_UP = 5


class SearchQueue:
    def __init__(
        self,
        spec: Spec,
        folder: SearchFolder,
        fill: Callable[[Params], Params],
        keepers: Sequence[Callable[[Record], None]],
        observer: Observer,
        deadline: float,
    ) -> None:
        """Each run that ends goes to the folder, and then to the `keepers` in turn."""
        self._settings, self._folder, self._fill = spec.settings, folder, fill
        self._keepers, self._observer, self._deadline = keepers, observer, deadline
        self._records = {_key(record): self._rewound(record) for record in folder.records()}
        trials = [record for record in self.records if record.role == "trial"]
        self._study = None if spec.settings.sampler == "grid" else Study(spec.space, spec.settings, trials)
        self._waiting = deque[Record]()
        self._numbers = (number for number in count() if ("trial", number) not in self._records)
        self._unproposed = max(0, spec.settings.trials - len(trials)) if self._study else 0
        self._losses, self._failures = Counter[tuple[str, int]](), 0
        self.exhausted = False

    @property
    def records(self) -> list[Record]:
        return [self._records[key] for key in sorted(self._records)]

    @property
    def finished(self) -> list[Record]:
        return [record for record in self.records if record.state != "running"]

    @property
    def remaining(self) -> int:
        """Runs still to start, unless the space or the time runs out first."""
        return len(self._waiting) + self._unproposed

    @property
    def has_time(self) -> bool:
        return time.monotonic() <= self._deadline

    def enqueue(self, runs: Iterable[Record]) -> None:
        self._waiting += runs

    def start_next(self) -> Record | None:
        """Return the next run, now recorded as running, or `None` if none is to start now."""
        if not self.has_time or self._hopeless:
            return None
        if record := self._waiting.popleft() if self._waiting else self._propose():
            curve = earlier.curve if (earlier := self._records.get(_key(record))) else []
            # An interrupted record may be older than some parameters.
            record = replace(record, params=self._fill(configure(record.params)), started=time.time(), curve=curve)
            self._folder.save(record)
            self._records[_key(record)] = record
            self._observer.update(record)
        return record

    def checkpoint_of(self, record: Record) -> bytes | None:
        return self._folder.checkpoints(record)[record.epochs].read_bytes() if record.curve else None

    def progress(self, record: Record, point: Point, checkpoint: bytes | None) -> None:
        record.add(point)
        if checkpoint:
            self._folder.save_checkpoint(record, checkpoint)
            del self._losses[_key(record)]
        self._observer.update(record)

    def lose(self, record: Record, failure: RunFailure) -> None:
        """Let a run whose worker is gone go on from its checkpoint, or else fail it."""
        if failure.of_the_node:  # which would fail one trial after another, and use them all up
            raise ChildProcessError(f"{failure.text} Finished trials are saved, and the same command resumes.")
        self._losses[_key(record)] += 1
        if not failure.may_pass or self._losses[_key(record)] >= ATTEMPTS:
            self.finish(replace(record, error=failure.text), "failed", {})
            return
        record = self._records[_key(record)] = self._rewound(record)
        self._waiting.appendleft(record)
        self._observer.note(f"{label(record)} goes on from epoch {record.epochs}. {failure.text}")

    def finish(self, record: Record, state: State, products: Mapping[str, Product]) -> None:
        record = replace(record)  # so that it counts as running until it is saved
        record.end(state, products)
        self._folder.save(record, products)
        for keep in self._keepers:
            keep(record)
        self._records[_key(record)] = record
        if record.role == "trial":
            self._failures += state == "failed"
            if self._study:
                self._study.tell(record)
        self._observer.update(record)

    @property
    def _hopeless(self) -> bool:
        """Whether trials have only failed, and none that is running has got anywhere."""
        trials = (record for record in self._records.values() if record.role == "trial")
        return self._failures >= FAILURES_TO_GIVE_UP and not any(t.curve and t.state != "failed" for t in trials)

    def _rewound(self, record: Record) -> Record:
        if record.state != "running":
            return record
        epoch = max((epoch for epoch in self._folder.checkpoints(record) if epoch <= record.epochs), default=-1)
        return replace(record, curve=[point for point in record.curve if point.epoch <= epoch])

    def _propose(self) -> Record | None:
        if not (self._study and self._unproposed):
            return None
        number = next(self._numbers)
        proposal = self._study.ask(number)
        if proposal is None:
            self.exhausted, self._unproposed = True, 0
            return None
        self._unproposed -= 1
        (params, proposer), draw = proposal, self._settings.draws[0]
        seed = derive_seed(self._settings.seed, number)
        return Record("trial", number, self._fill(params), seed, proposer, shots=draw.shots, draw=draw.seed)


def _key(record: Record) -> tuple[str, int]:
    return record.role, record.number
