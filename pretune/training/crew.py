"""The runs that one worker trains side by side. Every executor drives this, which is why their results are equal."""

import time
from dataclasses import dataclass, field, replace

from pretune.training.dispatch import WorkerInstructions
from pretune.training.execution import EpochReport, Reports, RunKey, Workloads
from pretune.training.runner import Runner
from pretune.training.sharing import SharedPasses, Step, Work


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
            runner = Runner(run, self._workloads[run.variant], checkpoint)
            self._members[run.key] = _Member(runner, run.variant.backbone, run.patience)
        news, due = Reports(), time.monotonic() + min(member.patience for member in self._members.values())
        while True:
            news += (latest := self._advance())
            if not latest:
                self._take_pass()
            elif time.monotonic() > due or any(self._members[key].runner.is_urgent(each) for key, each in latest):
                break
        for key, report in news:
            if report.is_last:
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
