"""The driver's book-keeping: what runs next, and who hears of it when a run ends."""

import time
from collections import deque
from collections.abc import Callable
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


class Ledger:
    def __init__(
        self,
        spec: Spec,
        folder: SearchFolder,
        baselines: list[Params],
        fill: Callable[[Params], Params],
        tracker: SearchTracker,
        observer: Observer,
        deadline: float,
    ) -> None:
        self._settings, self._folder, self._fill = spec.settings, folder, fill
        self._tracker, self._observer, self._deadline = tracker, observer, deadline
        stored = folder.records()
        self.finished = [record for record in stored if record.state != "running"]
        trials = [record for record in stored if record.role == "trial"]
        self.study = Study(spec.space, spec.settings, trials)
        self.exhausted = False

        # Baselines share the search's own seed, so `pretune train` repeats them.
        wanted = [Record("baseline", number, params, spec.settings.seed) for number, params in enumerate(baselines)]
        done = {record.number for record in self.finished if record.role == "baseline"}
        self._waiting = deque(record for record in wanted if record.number not in done)
        self._waiting += [each for each in trials if each.state == "running" and each.number < spec.settings.trials]
        taken = {record.number for record in trials}
        self._numbers = (number for number in count() if number not in taken)
        self._unproposed = max(0, spec.settings.trials - len(trials))
        self.remaining = len(self._waiting) + self._unproposed
        """Runs still to do, unless the space or the time runs out first."""

    def start_next(self) -> Record | None:
        """Return the next run, now recorded as running, or `None` when there are no more."""
        if time.monotonic() > self._deadline:
            return None
        if record := self._waiting.popleft() if self._waiting else self._propose():
            # An interrupted record may be older than some parameters.
            record = replace(record, params=self._fill(configure(record.params)), started=time.time(), curve=[])
            self._folder.save(record)
            self._observer.update(record)
        return record

    def progress(self, record: Record) -> None:
        self._observer.update(record)

    def finish(self, record: Record, state: State, prompt: bytes | None = None) -> None:
        record.state, record.ended = state, time.time()
        self._folder.save(record, prompt)
        self.finished.append(record)
        if record.role == "trial":
            self.study.tell(record)
        self._observer.update(record)
        self._tracker.log(record)

    def _propose(self) -> Record | None:
        if not self._unproposed:
            return None
        number = next(self._numbers)
        proposal = self.study.ask(number)
        if proposal is None:
            self.exhausted = True
            return None
        self._unproposed -= 1
        params, proposer = proposal
        return Record("trial", number, self._fill(params), derive_seed(self._settings.seed, number), proposer)
