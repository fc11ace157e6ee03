"""The executor that trains on Ray. Its imports wait until Ray's environment is set, which Ray reads only once."""

from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from pretune.backbone.devices import gpu_fault, has_a_card, uses_gpu
from pretune.backbone.image_tower import ImageTower
from pretune.cluster.joined_ray import joined_ray
from pretune.cluster.local_ray import local_ray
from pretune.config.definition import Definition
from pretune.config.settings import Settings
from pretune.observer import Observer
from pretune.training.execution import RunQueue, Workloads

if TYPE_CHECKING:
    from pretune.cluster.capacity import Capacity
    from pretune.cluster.extraction import ClusterExtractors


class RayExecutor(ExitStack):
    """Starts Ray, or joins the one at the address, when it is first needed. Leaving its context leaves that Ray."""

    def __init__(self, definition: Definition, address: str | None, log_file: Path, observer: Observer) -> None:
        super().__init__()
        self._definition, self._address, self._log_file, self._observer = definition, address, log_file, observer

    def run(self, queue: RunQueue, workloads: Workloads) -> None:
        capacity, settings = self._capacity, self._usable(self._definition.settings)
        from pretune.cluster.tuning import run_on_tune

        # Sized for the whole search, so that every run of it has the same number of threads, however often it resumes.
        run_on_tune(queue, workloads, capacity, capacity.share(settings))

    def extractors(self, tower: ImageTower, settings: Settings) -> "ClusterExtractors":
        capacity = self._capacity
        from pretune.cluster.extraction import ClusterExtractors

        return ClusterExtractors(tower, self._usable(settings), capacity)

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
