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
from pretune.decision.reuse import Donors, Origin, computing_versions
from pretune.decision.search import Search
from pretune.errors import InputError
from pretune.features.needs import Variant, without_variant
from pretune.model.prompt import Prompt
from pretune.parts.core.parameter import Params
from pretune.parts.tuning import tunes_images
from pretune.results import PROMPT_FILE, EpochScore, FullResult, mean_result
from pretune.seeds import derive_seed
from pretune.store.run import Run, State, label, member_basis
from pretune.training.execution import ATTEMPTS, Assignment, EpochReport, RunFailure, RunKey, Trained

if TYPE_CHECKING:
    from pretune.search.sampling import Sampling

Listener = Callable[[Run], None]

RECORD_SECONDS = 2


class SearchQueue:
    """A `RunQueue` that `owed` and Optuna fill and ASHA prunes, and whose every change is saved in the folder."""

    def __init__(
        self,
        search: Search,
        fill: Callable[[Params], Params],
        keepers: Sequence[Listener],
        watchers: Sequence[Listener],
        note: Callable[[str], None],
        started: float | None = None,
        donors: Donors | None = None,
        seconds_in_tower: Callable[..., float] = lambda params, is_encoded: 0,
    ) -> None:
        """Each run that ends goes to the folder, and then to the `keepers` in turn.

        The `watchers` hear of each start, each epoch and each end. The command `started` at that monotonic time.
        """
        self._search, self._settings, self._folder, self._fill = search, search.settings, search.folder, fill
        self._keepers, self._watchers, self._note, self._seconds_in_tower = keepers, watchers, note, seconds_in_tower
        started = time.monotonic() if started is None else started
        self._deadline = started + (self._settings.time_limit or math.inf)
        self._origin = started - max((run.elapsed for run in search.runs), default=0)
        self._runs: dict[RunKey, Run] = {run.key: search.folder.rewound(run) for run in search.runs}
        self._donors, self._versions = donors, computing_versions()
        self._stage = Stage("", [], [])
        self._waiting = deque[Run]()
        self._number = 0
        self._losses, self._failures = Counter[RunKey](), 0
        self._curve_due: dict[RunKey, float] = {}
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

        search, manifest = self.search, self._search.manifest
        mended = [run.params for run in search.outdated if run.role == "trial" and manifest.changed_code(run)]
        leaders = [*manifest.leaders, *mended]
        return Sampling(search.space, self._settings, search.runs, leaders, manifest.searches, self._is_affordable)

    def stages(self) -> Iterator[Stage]:
        """Begin each stage that is owed, once the one before is done. None comes twice, so this always ends."""
        begun: set[str] = set()
        for run, origins in [*self._donors.candidates()] if self._donors else ():
            self._take(run, origins)
        while self._may_start and (stage := next((each for each in owed(self.search) if each.name not in begun), None)):
            begun.add(stage.name)
            for at, wave in enumerate(self._donors.waves(stage.runs) if self._donors else [stage.runs]):
                self._donors = Donors(self.search) if at else self._donors
                left = [run for run in wave if not self._is_taken_whole(run)]
                self._stage, self._waiting = stage, deque(run for run in left if run.role != "probe")
                yield replace(stage, runs=left)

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
        return (
            [*dict.fromkeys(each for run in self._waiting for each in self._variants_of(run))]
            if self._may_start
            else []
        )

    def most_at_once(self, cards: int = 0) -> int:
        if self._stage.role == "candidate":
            searches = len(self._search.manifest.searches)
            return self._settings.concurrency or max(cards, searches * self._settings.trials_at_once())
        if self._settings.rows:
            return self._settings.concurrency or len(self._waiting)
        has_trials = self._stage.proposes or any(run.role == "trial" for run in self._waiting)
        return self._settings.trials_at_once(cards) if has_trials else self._settings.concurrency or len(self._waiting)

    def shares_passes(self) -> bool:
        if not (self._stage.proposes and self._settings.lets_share(is_sampled=True)):
            return False
        definition = self._search.definition
        every = [*(params for space in definition.spaces for params in space.part_by_part()), *definition.portfolio]
        return all(definition.registry.can_share(self._fill(params)) for params in every if "epochs" in params)

    def start_next(self) -> Assignment | None:
        if not self.has_more:
            return None
        if not self._waiting:
            self._propose()
        if not self._waiting or not self.encoded.issuperset(self._variants_of(self._waiting[0])):
            return None
        run = self._begun(self._waiting.popleft())
        self._folder.save(run)
        self._runs[run.key] = run
        self._tell(run)
        try:
            members = [*map(self._trained, self._members_of(run))]
        except InputError as error:
            self._finish(replace(run, error=str(error), failure="broke_off"), "failed", {})
            return self.start_next()
        trained_on = (name for name in self._search.manifest.datasets_of(run) if name not in run.taken)
        return Assignment(
            run.key,
            without_variant(run.params),
            run.seed,
            run.drawn,
            rung_epochs(run, self._settings),
            whole=run.proposer is None,  # a sampled trial is refitted only if it wins
            resumable=self._search.is_a_search,
            shares=self._shares(run),
            variant=self._variants_of(run)[0],
            max_gflops=self._settings.max_gflops,
            by_data={name: without_variant(run.params_on(name)) for name in trained_on},
            skips_folds=run.skips_folds,
            members=members,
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
            elif not report.is_last and self._search.is_a_search:
                self._keep_curve(run)
            self._tell(run)
        if report.error:
            self._finish(replace(run, error=report.error, failure=report.failure), "failed", {})
        elif report.results:
            results = {name: replace(each, made_with=self._versions) for name, each in report.results.items()}
            if run.taken:
                self._take(run, self._origins(run), results)
            else:
                self._finish(run, "pruned" if run.epochs < run.length else "complete", results)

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

    def _keep_curve(self, run: Run) -> None:
        """`status` reads it. A restart cuts it back to the checkpoint."""
        if time.monotonic() > self._curve_due.setdefault(run.key, time.monotonic() + RECORD_SECONDS):
            self._folder.save(run)
            del self._curve_due[run.key]

    def _begun(self, run: Run) -> Run:
        """One that was interrupted keeps its start and its version of the space.

        It keeps its curve too, unless it now has other data sets to train on than its checkpoint has.
        """
        manifest = self._search.manifest
        run = self._runs.get(run.key) or replace(run, space=len(manifest.spaces))
        basis, taken = manifest.basis_of(run, self._search.registry), [*self._origins(run)]
        curve = [*run.curve] if taken == run.taken else []
        basis |= member_basis(self._members_of(run))
        started = run.started or time.time()
        return replace(run, started=started, elapsed=self._elapsed, curve=curve, basis=basis, taken=taken)

    @property
    def _elapsed(self) -> float:
        return round(time.monotonic() - self._origin, 2)

    def _is_affordable(self, params: Params) -> bool:
        """Tuning the image tower may take a hundred times as long as another trial, and must fit the time left."""
        if not (self._settings.time and tunes_images(params)):
            return True
        if all(run.state == "failed" for run in self._runs.values() if run.role == "trial"):  # so that one runs
            return True
        is_encoded = self._search.definition.variant_of(self._fill(params)) in self.encoded
        return self._elapsed + self._seconds_in_tower(params, is_encoded=is_encoded) <= self._settings.time

    def _members_of(self, run: Run) -> list[Run]:
        return [self._runs[key] for key in run.sources] if run.role == "ensemble" else []

    def _variants_of(self, run: Run) -> list[Variant]:
        return [self._search.definition.variant_of(each.params) for each in self._members_of(run) or [run]]

    def _trained(self, run: Run) -> Trained:
        prompts = {name: Prompt.load(self._folder.folder_of(run, name) / PROMPT_FILE) for name in run.results}
        return Trained(self._variants_of(run)[0], prompts, run.results)

    def _origins(self, run: Run) -> dict[str, Origin]:
        return self._donors.origins(run) if self._donors else {}

    def _is_taken_whole(self, run: Run) -> bool:
        origins = self._origins(run)
        if len(origins) < len(self._search.manifest.datasets_of(run)):
            return False
        self._take(run, origins)
        return True

    def _take(self, run: Run, origins: Mapping[str, Origin], trained: Mapping[str, FullResult] = {}) -> None:
        """End a run with others' results. A curve is a mean over the data sets, so only a whole run's is kept."""
        found = {name: origin.result() for name, origin in origins.items()} | dict(trained)
        results = {name: found[name] for name in self._search.manifest.datasets_of(run)}
        run, theirs = replace(self._begun(run), taken=[*origins]), next(iter(origins.values())).run
        self._folder.save(replace(run, curve=[]))  # first, so that a kill never leaves files without a record
        is_from_one_run = all(origin.run is theirs for origin in origins.values())
        if is_from_one_run and len(theirs.results) == len(origins) == len(results):
            self._finish(replace(run, curve=theirs.curve, seconds=theirs.seconds), theirs.state, results)
        else:
            mean = mean_result([*results.values()])
            self._finish(
                replace(run, curve=[EpochScore(run.length, None, mean.val, mean.objective)]), "complete", results
            )

    def _finish(self, run: Run, state: State, results: Mapping[str, FullResult]) -> None:
        run = replace(run, elapsed=self._elapsed)  # a copy, so that it counts as running until it is saved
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
        wanted = run.is_trained and self._settings.lets_share(is_sampled=run.proposer is not None)
        return (
            wanted and run.key not in self._broken_off and all(map(self._search.registry.can_share, run.configurations))
        )

    @property
    def _may_start(self) -> bool:
        """Nothing starts after the time limit, or if trials have only failed and none that is running got anywhere."""
        trials = (run for run in self._runs.values() if run.role == "trial")
        is_hopeless = self._failures >= FAILURES_TO_GIVE_UP and not any(t.curve and t.state != "failed" for t in trials)
        return time.monotonic() <= self._deadline and not is_hopeless

    def _free_number(self) -> int:
        outdated = {run.key for run in self._search.outdated}
        keys = ((self._stage.role, number) for number in count(self._number))
        _, self._number = next(key for key in keys if key not in self._runs and key not in outdated)
        return self._number

    def _propose(self) -> None:
        number = self._free_number()
        if self._stage.role == "candidate":
            self._propose_candidate(number)
        elif proposal := self.sampling.propose(number):
            (params, proposer), draw = proposal, self._settings.draws[0]
            seed = derive_seed(self._settings.seed, number)
            run = Run("trial", number, self._fill(params), seed, proposer, shots=draw.shots, draw=draw.seed)
            self._waiting.append(run)
            self.sampling.hear(run)

    def _propose_candidate(self, number: int) -> None:
        if not (proposal := self.sampling.propose_candidate(number)):
            return
        (params, proposer, arm, turn), manifest, seed = proposal, self._search.manifest, self._settings.seed
        row, search = next((row, each) for row in manifest.rows for each in row.searches if each.arm == arm)
        by_data = search.by_data(params, manifest.datasets, self._search.registry)
        run = Run(
            "candidate", number, self._fill(params), derive_seed(seed, turn), proposer, shots=search.shots, draw=seed
        )
        filled = {name: self._fill(each) for name, each in by_data.items()}
        self._waiting.append(replace(run, row=row.name, by_data=filled, arm=search.arm, turn=turn, only=search.only))
        self.sampling.hear(self._waiting[-1])
