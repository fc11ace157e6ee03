"""The seam between what decides on runs, a `RunQueue`, and what trains them, an `Executor`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol, Self

from pretune.backbone.compute import best_compute
from pretune.backbone.names import Precisions
from pretune.backbone.text_tower import TextTower
from pretune.data.draw import Draw
from pretune.errors import cause_of, is_out_of_memory
from pretune.features.images import StoredArray
from pretune.features.needs import UNVARIED, Variant
from pretune.model.prompt import Prompt
from pretune.parts.core.parameter import Params
from pretune.parts.core.registry import Registry
from pretune.results import EpochScore, Failure, FullResult, Result
from pretune.training.task import Tasks

ATTEMPTS = 3
"""Work that meets so many failures in a row is taken to be their cause."""

LESS_MEMORY = "Lower concurrency or batch_size, or raise resources."

RunKey = tuple[str, int]
"""A run's role and its number, by which the queue knows it."""


@dataclass(frozen=True)
class RunFailure:
    """An exception or a dead worker, in words for the user."""

    text: str
    may_pass: bool
    """Whether the same work may succeed elsewhere, or beside other neighbours."""
    of_the_node: bool = False
    """Whether any other work would meet it too."""
    cause: BaseException | None = None

    @classmethod
    def of(cls, error: BaseException) -> Self:
        import torch

        if isinstance(error, torch.OutOfMemoryError) or is_out_of_memory(error):
            return cls(f"It ran out of memory. {LESS_MEMORY}", may_pass=True, cause=error)
        return cls(f"{type(error).__name__}: {cause_of(error)}.", may_pass=False, cause=error)


@dataclass(frozen=True)
class Workload:
    """What a queue's runs of one variant share. It can travel to another machine."""

    tasks: Tasks
    tower: TextTower
    registry: Registry
    precisions: Precisions

    def placed(self, *, gpu: bool) -> Self:
        """Return it with its tower on this machine's best device."""
        return replace(self, tower=self.tower.to(best_compute(self.precisions, gpu)))

    def stored_arrays(self) -> list[StoredArray]:
        """Return what must be in a machine's cache before it can train."""
        tasks = (task for by_name in self.tasks.values() for task in by_name.values())
        return [array for task in tasks for images in task.all_images() for array in images.stored_arrays()]


Workloads = Mapping[Variant, Workload]


def all_placed(workloads: Workloads, *, gpu: bool) -> Workloads:
    """Variants of one backbone share its tower, and so can share passes."""
    by_backbone = {variant.backbone: workload for variant, workload in workloads.items()}
    towers = {backbone: workload.placed(gpu=gpu).tower for backbone, workload in by_backbone.items()}
    return {variant: replace(workload, tower=towers[variant.backbone]) for variant, workload in workloads.items()}


@dataclass(frozen=True)
class Trained:
    """A run that has ended, as a member of an ensemble."""

    variant: Variant
    prompts: Mapping[str, Prompt]
    """By data set, like the next."""
    results: Mapping[str, Result]


@dataclass(frozen=True)
class Assignment:
    """One run, as an executor sees it."""

    key: RunKey
    params: Params
    seed: int
    draw: Draw
    rungs: Sequence[int] = ()
    """The epochs after which it may be pruned."""
    whole: bool = True
    """Whether it trains on all the base classes, besides any folds."""
    resumable: bool = False
    """Whether the queue keeps checkpoints of it."""
    shares: bool = False
    """Whether it may share its passes through the text tower with other runs, which changes its rounding."""
    variant: Variant = UNVARIED
    max_gflops: float | None = None
    """It fails before any training if an image would take more."""
    by_data: Mapping[str, Params] | None = None
    """The data sets to train on, each with its configuration. By default they are all, with `params`."""
    skips_folds: bool = False
    members: Sequence[Trained] = ()
    """If it has any, it trains nothing, and scores their ensemble."""
    patience: float = 1.0
    """A worker stands idle while the queue hears its news, so what needs no answer is gathered for so many seconds."""


@dataclass(frozen=True)
class EpochReport:
    """A run's news. Its last report has either results, by data set, or an error."""

    point: EpochScore | None = None
    results: dict[str, FullResult] = field(default_factory=dict)
    error: str | None = None
    failure: Failure | None = None
    checkpoint: bytes | None = None
    note: str | None = None
    seconds: float = 0.0
    """That it has trained since its previous report."""

    @property
    def is_last(self) -> bool:
        return bool(self.results or self.error)


Reports = list[tuple[RunKey, EpochReport]]
"""Some runs' reports, in the order in which they were made."""


class RunQueue(Protocol):
    """Hands out runs, and hears what becomes of them."""

    def most_at_once(self, cards: int = 0) -> int:
        """Return how many of its runs may train side by side, given so many GPUs."""

    def shares_passes(self) -> bool:
        """Tell whether the runs that it will propose can train in one pass with others."""

    def start_next(self) -> Assignment | None:
        """Return the next run, or `None` if none is to start now."""

    def checkpoint_of(self, assignment: Assignment) -> bytes | None:
        """Return what an interrupted run goes on from."""

    def goes_on(self, assignment: Assignment, point: EpochScore) -> bool:
        """Tell whether a run that has reached this point should train on."""

    def report(self, assignment: Assignment, report: EpochReport) -> None:
        """Take a run's news."""

    def lose(self, assignment: Assignment, failure: RunFailure) -> None:
        """Take back a run that broke off without a last report. It may be handed out again."""


class Executor(Protocol):
    """Trains runs, in this process or elsewhere."""

    def run(self, queue: RunQueue, workloads: Workloads) -> None:
        """Return once the queue has no more to start, and all that it started has ended."""
