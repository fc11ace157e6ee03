"""A search's book-keeping: what runs next, and who hears of it when a run ends."""

import math
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import count
from typing import TYPE_CHECKING

from pretune.decision.budget import FAILURES_TO_GIVE_UP, rung_epochs
from pretune.decision.plan import Stage, owed
from pretune.decision.search import Search
from pretune.features.needs import Variant, without_variant
from pretune.parts.core.parameter import Params
from pretune.results import EpochScore, FullResult, mean_result
from pretune.seeds import derive_seed
from pretune.store.run import Run, State, label
from pretune.training.execution import ATTEMPTS, Assignment, EpochReport, RunFailure, RunKey
from pretune.training.probe import WITHOUT_TRAINER

if TYPE_CHECKING:
    from pretune.search.sampling import Sampling

Listener = Callable[[Run], None]


class SearchQueue:
    """A `RunQueue` that `owed` and Optuna fill and ASHA prunes, and whose every change is saved in the folder."""

    def __init__(
        self,
        search: Search,
        fill: Callable[[Params], Params],
        keepers: Sequence[Listener],
        watchers: Sequence[Listener],
        note: Callable[[str], None],
        deadline: float = math.inf,
    ) -> None:
        """Each run that ends goes to the folder, and then to the `keepers` in turn.

        The `watchers` hear of each start, each epoch and each end.
        """
        self._search, self._settings, self._folder, self._fill = search, search.settings, search.folder, fill
        self._keepers, self._watchers, self._note, self._deadline = keepers, watchers, note, deadline
        self._runs: dict[RunKey, Run] = {run.key: search.folder.rewound(run) for run in search.runs}
        self._stage = Stage("", [], [])
        self._waiting = deque[Run]()
        self._number = 0
        self._losses, self._failures = Counter[RunKey](), 0
        self._broken_off: set[RunKey] = set()
        self.encoded: set[Variant] = set()
        """A run of any other variant holds the queue up, until the executor has returned and it is encoded too."""

    @property
    def search(self) -> Search:
        return self._search.with_runs([self._runs[key] for key in sorted(self._runs)])

    @property
    def finished(self) -> list[Run]:
        return [run for run in self.search.runs if run.state != "running"]

    @cached_property
    def sampling(self) -> "Sampling":
        from pretune.search.sampling import Sampling  # which imports Optuna, as one training need not

        return Sampling(self._search.space, self._settings, self.search.runs, self._search.manifest.leaders)

    def stages(self) -> Iterator[Stage]:
        """Begin each stage that is owed, once the one before is done. None comes twice, so this always ends."""
        begun: set[str] = set()
        while self._may_start and (stage := next((each for each in owed(self.search) if each.name not in begun), None)):
            begun.add(stage.name)
            self._stage, self._waiting = stage, deque(run for run in stage.runs if run.role not in WITHOUT_TRAINER)
            yield stage

    @property
    def has_more(self) -> bool:
        """Whether the stage has a run that could start."""
        if not self._may_start:
            return False
        if self._waiting or not self._stage.proposes:
            return bool(self._waiting)
        if self._stage.is_untrained:
            return self.sampling.is_untrained_next(self._free_number())
        return bool(self.sampling.remaining)

    @property
    def awaited(self) -> list[Variant]:
        """The variants of the runs that are waiting, if any of those can start."""
        return [*dict.fromkeys(Variant.of(run.params) for run in self._waiting)] if self._may_start else []

    def most_at_once(self, cards: int = 0) -> int:
        has_trials = self._stage.proposes or any(run.role == "trial" for run in self._waiting)
        return self._settings.trials_at_once(cards) if has_trials else self._settings.concurrency or len(self._waiting)

    def start_next(self) -> Assignment | None:
        if not self.has_more:
            return None
        if not self._waiting:
            self._propose()
        if not self._waiting or Variant.of(self._waiting[0].params) not in self.encoded:
            return None
        run = self._begun(self._waiting.popleft())
        self._folder.save(run)
        self._runs[run.key] = run
        self._tell(run)
        return Assignment(
            run.key,
            without_variant(run.params),
            run.seed,
            run.drawn,
            rung_epochs(run, self._settings),
            whole=run.proposer is None,  # a sampled trial is refitted only if it wins
            resumable=self._search.is_a_search,
            shares=self._shares(run),
            variant=Variant.of(run.params),
            max_gflops=self._settings.max_gflops,
        )

    def compute(self, run: Run, results_of: Callable[[], Mapping[str, FullResult]]) -> None:
        """Do a run that has no epochs and needs no executor."""
        run = self._begun(run)
        results = results_of()
        self._folder.save(run)  # first, so that a kill never leaves files without a record
        mean = mean_result([*results.values()])
        self._finish(replace(run, curve=[EpochScore(0, None, mean.val, mean.objective)]), "complete", results)

    def checkpoint_of(self, assignment: Assignment) -> bytes | None:
        run = self._runs[assignment.key]
        return self._folder.checkpoints(run)[run.epochs].read_bytes() if run.curve else None

    def goes_on(self, assignment: Assignment, point: EpochScore) -> bool:
        if point.epoch not in assignment.rungs:
            return True
        assert point.objective is not None
        return self.sampling.passes(self._runs[assignment.key], assignment.rungs.index(point.epoch), point.objective)

    def report(self, assignment: Assignment, report: EpochReport) -> None:
        run = self._runs[assignment.key]
        run.seconds += report.seconds
        if report.note:
            self._note(f"{label(run)}: {report.note}")
        if report.point:
            run.add(report.point)
            if report.checkpoint:
                self._folder.save_checkpoint(run, report.checkpoint)
                del self._losses[run.key]
            self._tell(run)
        if report.error:
            self._finish(replace(run, error=report.error, failure=report.failure), "failed", {})
        elif report.results:
            stopped_early = run.epochs < run.params.get("epochs", 0)
            self._finish(run, "pruned" if stopped_early else "complete", report.results)

    def lose(self, assignment: Assignment, failure: RunFailure) -> None:
        """Let the run go on from its checkpoint, or else fail it."""
        if failure.of_the_node:  # which would fail one trial after another, and use them all up
            raise ChildProcessError(f"{failure.text} Finished trials are saved, and the same command resumes.")
        run = self._runs[assignment.key]
        self._losses[run.key] += 1
        self._broken_off.add(run.key)
        if not failure.may_pass or self._losses[run.key] >= ATTEMPTS:
            self._finish(replace(run, error=failure.text, failure="broke_off"), "failed", {})
            return
        run = self._runs[run.key] = self._folder.rewound(run)
        self._waiting.appendleft(run)
        self._note(f"{label(run)} goes on from epoch {run.epochs}. {failure.text}")

    def _begun(self, run: Run) -> Run:
        """One that was interrupted keeps its start and its version of the space."""
        manifest = self._search.manifest
        run = self._runs.get(run.key) or replace(run, space=len(manifest.spaces))
        basis = manifest.basis_of(run, self._search.registry)
        return replace(run, started=run.started or time.time(), curve=[*run.curve], basis=basis)

    def _finish(self, run: Run, state: State, results: Mapping[str, FullResult]) -> None:
        run = replace(run)  # so that it counts as running until it is saved
        run.end(state, results)
        self._folder.save(run, results)
        for keep in self._keepers:
            keep(run)
        self._runs[run.key] = run
        self._failures += run.role == "trial" and state == "failed" and not run.is_ruled_out
        self._tell(run)

    def _tell(self, run: Run) -> None:
        if "sampling" in vars(self):  # until it is made, from the runs as they then are
            self.sampling.hear(run)
        for watch in self._watchers:
            watch(run)

    def _shares(self, run: Run) -> bool:
        """What must repeat exactly runs alone, unless the user says otherwise. So does a run that has broken off."""
        wanted = self._settings.lets_share(is_sampled=run.proposer is not None)
        return wanted and run.key not in self._broken_off and self._search.registry.can_share(run.params)

    @property
    def _may_start(self) -> bool:
        """Nothing starts after the time limit, or if trials have only failed and none that is running got anywhere."""
        trials = (run for run in self._runs.values() if run.role == "trial")
        is_hopeless = self._failures >= FAILURES_TO_GIVE_UP and not any(t.curve and t.state != "failed" for t in trials)
        return time.monotonic() <= self._deadline and not is_hopeless

    def _free_number(self) -> int:
        outdated = {run.key for run in self._search.outdated}
        keys = (("trial", number) for number in count(self._number))
        _, self._number = next(key for key in keys if key not in self._runs and key not in outdated)
        return self._number

    def _propose(self) -> None:
        number = self._free_number()
        if proposal := self.sampling.propose(number):
            (params, proposer), draw = proposal, self._settings.draws[0]
            seed = derive_seed(self._settings.seed, number)
            run = Run("trial", number, self._fill(params), seed, proposer, shots=draw.shots, draw=draw.seed)
            self._waiting.append(run)
            self.sampling.hear(run)
