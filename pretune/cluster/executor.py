"""The executor that trains on Ray, and each trial's share of the nodes.

Ray reads its environment only once, so its imports wait until that is set.
"""

import math
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from pretune.backbone.compute import gpu_fault, has_a_card, local_cards, uses_gpu
from pretune.cluster.connecting import joined_ray, local_ray
from pretune.config.definition import Definition
from pretune.config.settings import Settings
from pretune.errors import InputError
from pretune.features.images import ImageTowers
from pretune.observer import Observer
from pretune.training.execution import RunQueue, Workloads
from pretune.training.workers import MOST_PLACES

if TYPE_CHECKING:
    from pretune.cluster.capacity import Capacity
    from pretune.cluster.extraction import ClusterExtractors

Nodes = list[dict[str, float]]
"""Each one's resources, by Ray's names."""

_WORKERS_A_CARD = 4
_CORES = 2
_MOST_CORES = 8


@dataclass(frozen=True)
class Share:
    """The cores and the part of a GPU that one trial gets."""

    cpu: float
    gpu: float

    def slots(self, nodes: Nodes) -> int:
        """Return how many such shares the nodes hold. None spans two GPUs."""
        by_cores = [int(cores / self.cpu + 1e-6) for cores, _ in _sizes(nodes)]
        by_gpus = [int(gpus) * int(1 / self.gpu) for _, gpus in _sizes(nodes)] if self.gpu else by_cores
        return sum(map(min, by_cores, by_gpus))

    def unmet(self, nodes: Nodes) -> InputError:
        cores, gpus = max(_sizes(nodes), key=lambda size: size[::-1] if self.gpu else size, default=(0, 0))
        remedy = "Lower resources, or leave it unset" if cores else "Start a worker"
        return InputError(
            f"A trial asks for {self.cpu:g} cores and {self.gpu:g} GPUs, but the largest node has {cores:g} cores and "
            f"{gpus:g} GPUs. {remedy}."
        )


def allocate(settings: Settings, nodes: Nodes, *, shares_passes: bool = False) -> Share:
    """Fill in what the settings leave open from the nodes' resources, which need not be the driver's."""
    sizes = [(cores, gpus) for cores, gpus in _sizes(nodes) if cores]
    gpu = settings.gpu if settings.may_use_gpu else 0.0
    if gpu is None:
        gpu = _share_of_a_card(settings, count_cards(nodes), MOST_PLACES["cuda"] if shares_passes else 1)
    usable = [(cores, gpus) for cores, gpus in sizes if gpus >= gpu]
    cpu = settings.cpu
    if cpu is None and gpu:
        cpu = min([_CORES, *(cores / (gpus * int(1 / gpu)) for cores, gpus in usable)])
        cpu = min(cpu, max(1, int(cpu)))  # whole cores, or a part of one
    elif cpu is None:
        spare = sum(cores for cores, _ in usable) // settings.trials_at_once()
        fewest = 1 if settings.concurrency else _CORES
        cpu = min(max(fewest, spare), _MOST_CORES, max((cores for cores, _ in usable), default=1))
    return Share(cpu, gpu)


def count_cards(nodes: Nodes) -> int:
    return sum(int(gpus) for cores, gpus in _sizes(nodes) if cores)


def _share_of_a_card(settings: Settings, cards: int, places: int) -> float:
    """Ray fills one card before the next, so a share is as large as it takes for the trials to cover them all.

    Workers take turns on a card, while the trials in one pass go at once. So a pass is filled before a second worker.
    """
    if not cards:
        return 1 / _WORKERS_A_CARD if settings.device == "cuda" else 0.0  # a cluster may yet bring one
    workers = min(max(1, settings.trials_at_once(cards) // (cards * places)), _WORKERS_A_CARD)
    return math.floor(100 / workers) / 100


def _sizes(nodes: Nodes) -> list[tuple[float, float]]:
    return [(node.get("CPU", 0.0), node.get("GPU", 0.0)) for node in nodes]


class RayExecutor(ExitStack):
    """Starts Ray, or joins the one at the address, when it is first needed. Leaving its context leaves that Ray."""

    def __init__(self, definition: Definition, address: str | None, log_file: Path, observer: Observer) -> None:
        super().__init__()
        self._definition, self._address, self._log_file, self._observer = definition, address, log_file, observer

    def run(self, queue: RunQueue, workloads: Workloads) -> None:
        capacity, settings = self._capacity, self._usable(self._definition.settings)
        from pretune.cluster.tuning import run_on_tune

        # Sized for the whole search, so that every run of it has the same number of threads, however often it resumes.
        share = capacity.share(settings, shares_passes=queue.shares_passes())
        run_on_tune(queue, workloads, capacity, share, needs_gpu=settings.device == "cuda")

    @property
    def encodes(self) -> bool:
        """Whether its workers have more to encode on than the driver has: other nodes, or other cards."""
        return bool(self._address) or (self._definition.settings.may_use_gpu and local_cards() > 1)

    def extractors(self, towers: ImageTowers, settings: Settings) -> "ClusterExtractors":
        capacity = self._capacity
        from pretune.cluster.extraction import ClusterExtractors

        return ClusterExtractors(towers, self._usable(settings), capacity)

    def _usable(self, settings: Settings) -> Settings:
        """Ray counts a card whatever torch makes of it. Unless a share of one was asked for, workers then get cores."""
        return replace(settings, device="cpu") if not self._gpus_work and settings.gpu is None else settings

    @cached_property
    def _gpus_work(self) -> bool:
        settings, capacity = self._definition.settings, self._capacity
        if not settings.may_use_gpu or not (share := capacity.share(settings)).gpu:
            return True
        fault = capacity.ask(share, gpu_fault) if self._address else gpu_fault()
        is_news = bool(self._address) or not has_a_card()
        return uses_gpu(settings.device, fault, self._observer.note, is_expected=is_news)

    @cached_property
    def _capacity(self) -> "Capacity":
        address = self._address
        self._observer.stage(f"Joining the Ray at {address}" if address else "Starting Ray")
        self.enter_context(joined_ray(address, self._log_file) if address else local_ray(self._log_file))
        from pretune.cluster.capacity import Capacity

        return Capacity(self._observer, elastic=bool(address))
