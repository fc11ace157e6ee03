"""A search's book-keeping: what runs next, and who hears of it when a run ends."""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import count

from pretune.config.spec import Spec
from pretune.features.variant import Variant, without_variant
from pretune.parts.core.parameter import Params
from pretune.runs.budget import FAILURES_TO_GIVE_UP
from pretune.runs.folder import SearchFolder
from pretune.runs.naming import label
from pretune.runs.records import Manifest, Record, State
from pretune.runs.rungs import rung_epochs
from pretune.search.sampling import Sampling
from pretune.seeds import derive_seed
from pretune.training.execution import Assignment, EpochReport, RunKey
from pretune.training.failure import ATTEMPTS, RunFailure
from pretune.training.history import Point, Product

Listener = Callable[[Record], None]


class SearchQueue:
    """A `RunQueue` that Optuna fills and ASHA prunes, and whose every change is saved in the search's folder."""

    def __init__(
        self,
        spec: Spec,
        folder: SearchFolder,
        manifest: Manifest,
        fill: Callable[[Params], Params],
        keepers: Sequence[Listener],
        watchers: Sequence[Listener],
        note: Callable[[str], None],
        deadline: float,
    ) -> None:
        """Each run that ends goes to the folder, and then to the `keepers` in turn.

        The `watchers` hear of each start, each epoch and each end.
        """
        self._settings, self._folder, self._fill = spec.settings, folder, fill
        self._registry, self._space_version = spec.registry, len(manifest.space_versions)
        self._keepers, self._watchers, self._note, self._deadline = keepers, watchers, note, deadline
        self._records = {_key(record): folder.rewound(record) for record in folder.records()}
        self.sampling = Sampling(spec.space, spec.settings, self.records, manifest.leaders)
        self._waiting = deque[Record]()
        self._number = 0
        self._losses, self._failures = Counter[RunKey](), 0
        self._broken_off: set[RunKey] = set()
        self.encoded: set[Variant] = set()
        """A run of any other variant holds the queue up, until the executor has returned and it is encoded too."""
        self.only_untrained = False
        """While this is set, no run starts that has epochs, or that the sampler would have to propose."""

    @property
    def records(self) -> list[Record]:
        return [self._records[key] for key in sorted(self._records)]

    @property
    def finished(self) -> list[Record]:
        return [record for record in self.records if record.state != "running"]

    @property
    def remaining(self) -> int:
        """Runs still to start, unless the space or the time runs out first."""
        return len(self._waiting) + self.sampling.remaining

    @property
    def has_time(self) -> bool:
        return time.monotonic() <= self._deadline

    @property
    def awaited(self) -> list[Variant]:
        """The variants of the runs that are waiting, if any of those can start."""
        may_start = self.has_time and not self._hopeless and (not self.only_untrained or self.is_untrained_next)
        return [*dict.fromkeys(Variant.of(record.params) for record in self._waiting)] if may_start else []

    def most_at_once(self, cards: int = 0) -> int:
        has_trials = self.sampling.remaining or any(record.role == "trial" for record in self._waiting)
        return self._settings.trials_at_once(cards) if has_trials else self._settings.concurrency or self.remaining

    @property
    def is_untrained_next(self) -> bool:
        if self._waiting:
            return "epochs" not in self._waiting[0].params
        return self.sampling.is_untrained_next(self._free_number())

    def enqueue(self, runs: Iterable[Record]) -> None:
        self._waiting += runs

    def start_next(self) -> Assignment | None:
        if not self.has_time or self._hopeless or (self.only_untrained and not self.is_untrained_next):
            return None
        if not self._waiting:
            self._propose()
        if not self._waiting or Variant.of(self._waiting[0].params) not in self.encoded:
            return None
        record = self._waiting.popleft()
        earlier = self._records.get(_key(record)) or replace(record, space=self._space_version)
        params = self._registry.configure(record.params)  # an interrupted record may be older than some parameters
        record = replace(record, params=self._fill(params), started=earlier.started or time.time())
        record.curve, record.seconds, record.space = [*earlier.curve], earlier.seconds, earlier.space
        self._folder.save(record)
        self._records[_key(record)] = record
        self._tell(record)
        return Assignment(
            _key(record),
            without_variant(record.params),
            record.seed,
            self._settings.draw_of(record.shots, record.draw),
            rung_epochs(record, self._settings),
            on_folds=self._settings.on_folds,
            whole=record.proposer is None,  # a sampled trial is refitted only if it wins
            resumable=True,
            shares=self._shares(record),
            variant=Variant.of(record.params),
            max_gflops=self._settings.max_gflops,
        )

    def checkpoint_of(self, run: Assignment) -> bytes | None:
        record = self._records[run.key]
        return self._folder.checkpoints(record)[record.epochs].read_bytes() if record.curve else None

    def goes_on(self, run: Assignment, point: Point) -> bool:
        if point.epoch not in run.rungs:
            return True
        assert point.objective is not None
        return self.sampling.passes(self._records[run.key], run.rungs.index(point.epoch), point.objective)

    def report(self, run: Assignment, report: EpochReport) -> None:
        record = self._records[run.key]
        record.seconds += report.seconds
        if report.note:
            self._note(f"{label(record)}: {report.note}")
        if report.point:
            record.add(report.point)
            if report.checkpoint:
                self._folder.save_checkpoint(record, report.checkpoint)
                del self._losses[run.key]
            self._tell(record)
        if report.error:
            self.finish(replace(record, error=report.error), "failed", {})
        elif report.products:
            stopped_early = record.epochs < record.params.get("epochs", 0)
            self.finish(record, "pruned" if stopped_early else "complete", report.products)

    def lose(self, run: Assignment, failure: RunFailure) -> None:
        """Let the run go on from its checkpoint, or else fail it."""
        if failure.of_the_node:  # which would fail one trial after another, and use them all up
            raise ChildProcessError(f"{failure.text} Finished trials are saved, and the same command resumes.")
        record = self._records[run.key]
        self._losses[run.key] += 1
        self._broken_off.add(run.key)
        if not failure.may_pass or self._losses[run.key] >= ATTEMPTS:
            self.finish(replace(record, error=failure.text), "failed", {})
            return
        record = self._records[run.key] = self._folder.rewound(record)
        self._waiting.appendleft(record)
        self._note(f"{label(record)} goes on from epoch {record.epochs}. {failure.text}")

    def finish(self, record: Record, state: State, products: Mapping[str, Product]) -> None:
        record = replace(record)  # so that it counts as running until it is saved
        record.end(state, products)
        self._folder.save(record, products)
        for keep in self._keepers:
            keep(record)
        self._records[_key(record)] = record
        self._failures += record.role == "trial" and state == "failed" and not record.is_ruled_out
        self._tell(record)

    def _tell(self, record: Record) -> None:
        self.sampling.hear(record)
        for watch in self._watchers:
            watch(record)

    def _shares(self, record: Record) -> bool:
        """What must repeat exactly runs alone, unless the user says otherwise. So does a run that has broken off."""
        wanted = self._settings.lets_share(is_sampled=record.proposer is not None)
        return wanted and _key(record) not in self._broken_off and self._registry.can_share(record.params)

    @property
    def _hopeless(self) -> bool:
        """Whether trials have only failed, and none that is running has got anywhere."""
        trials = (record for record in self._records.values() if record.role == "trial")
        return self._failures >= FAILURES_TO_GIVE_UP and not any(t.curve and t.state != "failed" for t in trials)

    def _free_number(self) -> int:
        self._number = next(number for number in count(self._number) if ("trial", number) not in self._records)
        return self._number

    def _propose(self) -> None:
        number = self._free_number()
        if proposal := self.sampling.propose(number):
            (params, proposer), draw = proposal, self._settings.draws[0]
            seed = derive_seed(self._settings.seed, number)
            record = Record("trial", number, self._fill(params), seed, proposer, shots=draw.shots, draw=draw.seed)
            self._waiting.append(record)
            self.sampling.hear(record)


def _key(record: Record) -> RunKey:
    return record.role, record.number
