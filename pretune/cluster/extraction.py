"""Encoding images on a cluster's workers. The driver sends the towers and the files' bytes, so they read no disk."""

from collections import Counter, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import ray
import torch
from ray.exceptions import RayError, RayTaskError

from pretune.backbone.compute import Compute, best_compute
from pretune.cluster.capacity import Capacity
from pretune.cluster.executor import Share
from pretune.cluster.worker import failure_of, require_gpu
from pretune.config.settings import Settings
from pretune.data.formats import allow_large_images
from pretune.data.inspection import DECODING_THREADS
from pretune.errors import InputError
from pretune.features.images import ImageTowers
from pretune.features.needs import Form
from pretune.features.reader import Job, View, ViewTransform, unchanged_file
from pretune.process import keep_freed_memory
from pretune.training.execution import ATTEMPTS


class Extractor:
    """A Ray actor that holds the image towers, and encodes the batches that it is sent."""

    def __init__(self, towers: ImageTowers, compute: Compute, threads: int) -> None:
        torch.set_num_threads(threads)
        keep_freed_memory()
        allow_large_images()
        self._towers, self._compute = towers, compute
        self._decoders = ThreadPoolExecutor(DECODING_THREADS if compute.device == "cuda" else threads)

    def encode(self, transform: ViewTransform, job: Job) -> dict[Form, Any]:
        if self._compute.device == "cuda":
            require_gpu()
        return job.encoded(job.clips(transform, self._decoders), self._towers, self._compute)

    def ready(self) -> None:
        pass


class ClusterExtractors:
    """Shares batches among workers, which join as the cluster grows. None gets a batch before it is up."""

    def __init__(self, towers: ImageTowers, settings: Settings, capacity: Capacity) -> None:
        self._towers, self._settings, self._capacity = towers, settings, capacity
        self._idle: list[Any] = []
        self._busy: dict[Any, tuple[Any, int | None]] = {}
        """By the awaited call: the worker, and its batch unless it is starting."""

    @cached_property
    def compute(self) -> Compute:
        if not self._share.gpu:
            return best_compute(self._settings.precisions, gpu=False)
        return self._capacity.ask(self._share, partial(best_compute, self._settings.precisions))

    @property
    def workers(self) -> int:
        return self._capacity.slots(self._share)

    def encode(self, transform: ViewTransform, jobs: Sequence[Job]) -> Iterator[tuple[int, dict[Form, Any]]]:
        waiting, failures = deque(range(len(jobs))), Counter[int | None]()
        while left := len(waiting) + sum(at is not None for _, at in self._busy.values()):
            for _ in range(min(left, self._capacity.openings(self._share)) - len(self._idle) - len(self._busy)):
                self._start_worker()
            while self._idle and waiting:
                worker, at = self._idle.pop(), waiting.popleft()
                job = replace(jobs[at], views=[*map(_with_content, jobs[at].views)])
                self._busy[worker.encode.remote(transform, job)] = worker, at
            for call in ray.wait([*self._busy], timeout=1)[0]:
                worker, place = self._busy.pop(call)
                try:
                    arrays = ray.get(call)
                except RayError as error:
                    ray.kill(worker)
                    failures[place] += 1
                    if place is None:  # the workers' starts share one count
                        _allow_retry(error, failures[place] < ATTEMPTS * (1 + len(self._busy)))
                    else:
                        _allow_retry(error, failures[place] < ATTEMPTS)
                        waiting.append(place)
                    continue
                self._idle.append(worker)
                if place is not None:
                    yield place, arrays

    def release(self) -> None:
        """Give the workers' resources back, for trials."""
        for worker in (*self._idle, *(worker for worker, _ in self._busy.values())):
            ray.kill(worker)
        self._idle, self._busy = [], {}

    @cached_property
    def _share(self) -> Share:
        """One worker keeps a card busy. Several with shares of one would all be put on the first."""
        share = self._capacity.share(self._settings)
        return self._capacity.share(replace(self._settings, gpu=1)) if share.gpu and not self._settings.gpu else share

    @cached_property
    def _stored_towers(self) -> Any:
        self._towers.release()
        return ray.put(self._towers)

    def _start_worker(self) -> None:
        share = self._share
        kind = ray.remote(Extractor).options(num_cpus=share.cpu, num_gpus=share.gpu, scheduling_strategy="SPREAD")
        worker: Any = kind.remote(self._stored_towers, self.compute, max(1, int(share.cpu)))
        self._busy[worker.ready.remote()] = worker, None


def _with_content(view: View) -> View:
    example = view.picture.example
    return replace(view, picture=replace(view.picture, example=replace(example, source=unchanged_file(view.picture))))


def _allow_retry(error: RayError, attempts_left: bool) -> None:
    if isinstance(error, RayTaskError) and isinstance(error.cause, InputError):
        raise error.cause
    failure = failure_of(error)
    if not (failure.may_pass and attempts_left):
        raise ChildProcessError(f"The workers cannot encode the images. {failure.text}") from error
