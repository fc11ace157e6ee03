"""The driver's book-keeping: what runs next, and who hears of it when a run ends."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from itertools import count

from pretune.prompts.methods import configure
from pretune.prompts.parameter import Params
from pretune.search.folder import SearchFolder
from pretune.search.observer import Observer
from pretune.search.records import Record, State
from pretune.search.spec import Spec
from pretune.search.study import Study
from pretune.search.tracking import SearchTracker
from pretune.seeds import derive_seed
from pretune.training.history import Product


class Ledger:
    def __init__(
        self,
        spec: Spec,
        folder: SearchFolder,
        fill: Callable[[Params], Params],
        tracker: SearchTracker,
        observer: Observer,
        deadline: float,
    ) -> None:
        self._settings, self._folder, self._fill = spec.settings, folder, fill
        self._tracker, self._observer, self._deadline = tracker, observer, deadline
        self._records = {(record.role, record.number): record for record in folder.records()}
        trials = [record for record in self.records if record.role == "trial"]
        self._study = None if spec.settings.sampler == "grid" else Study(spec.space, spec.settings, trials)
        self._waiting = deque[Record]()
        self._numbers = (number for number in count() if ("trial", number) not in self._records)
        self._unproposed = max(0, spec.settings.trials - len(trials)) if self._study else 0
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
        """Return the next run, now recorded as running, or `None` when there are no more."""
        if not self.has_time:
            return None
        if record := self._waiting.popleft() if self._waiting else self._propose():
            # An interrupted record may be older than some parameters.
            record = replace(record, params=self._fill(configure(record.params)), started=time.time(), curve=[])
            self._records[record.role, record.number] = record
            self._folder.save(record)
            self._observer.update(record)
        return record

    def progress(self, record: Record) -> None:
        self._observer.update(record)

    def finish(self, record: Record, state: State, products: Mapping[str, Product]) -> None:
        record.end(state, products)
        self._records[record.role, record.number] = record
        self._folder.save(record, products)
        if self._study and record.role == "trial":
            self._study.tell(record)
        self._observer.update(record)
        self._tracker.log(record)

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
