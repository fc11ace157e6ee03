"""How fast a device encodes images, and trains the trials of a search on EuroSAT."""

import hashlib
import multiprocessing
import os
import random
import time
from collections import deque
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any

import torch

from pretune.backbone.compute import Compute
from pretune.backbone.loading import Backbone
from pretune.data.dataset import PLAIN_TEMPLATE
from pretune.data.draw import Draw
from pretune.data.inspection import DECODING_THREADS, Picture
from pretune.features.reader import BATCH, Job
from pretune.features.variant import UNVARIED
from pretune.features.views import View, ViewTransform
from pretune.parts.core.parameter import Params
from pretune.parts.core.registry import BUILT_IN
from pretune.results import EpochScore
from pretune.selftest.models import eurosat_sized_task, random_clip, random_files
from pretune.training.execution import Assignment, EpochReport, Workload
from pretune.training.failure import RunFailure
from pretune.training.in_process import InProcessExecutor

_DRAW, _EPOCHS, _RUNGS = Draw(16, 1), 50, (17, 33)
_ENCODERS: dict[str, list[Any]] = {
    "encoder": ["bilstm", "transformer", "mlp"],
    "bottleneck": [32, 64, 128, 256],
    "context_length": [4, 8, 16],
    "shared": [True, False],
    "residual": [True, False],
}


def images_a_second(backbone: Backbone, compute: Compute, batches: int) -> tuple[float, float]:
    """Return the rate from JPEG files of 256 pixels, with augmentation, and that of the tower on ready pixels."""
    files, transform = random_files(64, 256), ViewTransform(backbone.image.preprocess, 1, as_published=False)
    pictures = [Picture(file, hashlib.sha256(file.read()).hexdigest()) for file in files]
    views = [View(pictures[at % len(pictures)], "reference", at) for at in range(batches * BATCH[compute.device])]
    clips = [*map(transform.clip, views[: BATCH[compute.device]])]

    def bare() -> None:
        features, _ = backbone.image.frozen_pass(clips, compute, (), to_the_end=True)
        assert features is not None
        features.cpu()

    bare()
    start = time.perf_counter()
    with ThreadPoolExecutor(DECODING_THREADS) as decoders:
        Job(views, ("features",)).encoded(transform, backbone.image, compute, decoders)
    middle = time.perf_counter()
    for _ in range(batches):
        bare()
    return len(views) / (middle - start), len(views) / (time.perf_counter() - middle)


def trials_a_minute(backbone: Backbone, compute: Compute, trials: int, *, shares: bool) -> float:
    """Train trials of the space `eurosat` in this process, each with its validations, its test and its prompt."""
    return 60 * trials / _seconds_for(_warm_workload(backbone, compute), trials, 0, shares)


def trials_a_minute_on_workers(compute: Compute, trials: int, workers: int) -> float:
    """Do the same in several processes that share the device, as Ray's workers would. Each trains so many."""
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(workers, context) as pool:
        barrier = manager.Barrier(workers, timeout=180)
        calls = [pool.submit(_worker, compute, trials, seed, barrier) for seed in range(workers)]
        return 60 * trials * workers / max(call.result() for call in calls)


def _worker(compute: Compute, trials: int, seed: int, barrier: Any) -> float:
    torch.set_num_threads(max(1, min(2, (os.cpu_count() or 1) // barrier.parties)))
    workload = _warm_workload(random_clip(small=False), compute)
    barrier.wait()
    return _seconds_for(workload, trials, seed, shares=True)


def _warm_workload(backbone: Backbone, compute: Compute) -> Workload:
    tasks = {_DRAW: {"data": eurosat_sized_task(backbone)}}
    workload = Workload(tasks, backbone.text.to(compute), BUILT_IN, compute.precisions)
    few = [{"encoder": encoder, "epochs": 2} for encoder in _ENCODERS["encoder"]]
    InProcessExecutor(gpu=compute.device == "cuda").run(_Trials(few, workload, shares=True), {UNVARIED: workload})
    return workload


def _seconds_for(workload: Workload, trials: int, seed: int, shares: bool) -> float:
    generator = random.Random(seed)
    drawn = [{name: generator.choice(values) for name, values in _ENCODERS.items()} for _ in range(trials)]
    queue, start = _Trials(drawn, workload, shares=shares), time.perf_counter()
    InProcessExecutor(gpu=workload.tower.compute.device == "cuda").run(queue, {UNVARIED: workload})
    return time.perf_counter() - start


class _Trials:
    """A `RunQueue` that stops half of its trials at each rung, as ASHA would, but by their numbers."""

    def __init__(self, configurations: list[Params], workload: Workload, *, shares: bool) -> None:
        self._waiting = deque[Assignment]()
        for number, given in enumerate(configurations):
            params = BUILT_IN.configure({"method": "pre", "epochs": _EPOCHS, **given})
            params = BUILT_IN.fill(params, workload.tower.tokenizer, PLAIN_TEMPLATE)
            self._waiting.append(Assignment(("trial", number), params, number, _DRAW, _RUNGS, shares=shares))
        self._count = len(configurations)

    def most_at_once(self, cards: int = 0) -> int:
        return self._count

    def start_next(self) -> Assignment | None:
        return self._waiting.popleft() if self._waiting else None

    def checkpoint_of(self, run: Assignment) -> bytes | None:
        return None

    def goes_on(self, run: Assignment, point: EpochScore) -> bool:
        return point.epoch not in _RUNGS or run.key[1] % 2 ** (_RUNGS.index(point.epoch) + 1) == 0

    def report(self, run: Assignment, report: EpochReport) -> None:
        if report.error:
            raise ArithmeticError(report.error)

    def lose(self, run: Assignment, failure: RunFailure) -> None:
        raise failure.cause or RuntimeError(failure.text)
