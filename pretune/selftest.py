"""A check of a device against the CPU, and its speed. It needs only torch and open_clip, and downloads nothing."""

import hashlib
import io
import logging
import multiprocessing
import os
import platform
import random
import sys
import time
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import open_clip
import torch
from PIL import Image
from torch import Tensor

from pretune.backbone.compute import CPU, Compute, card_bytes, local_cards, tokens_a_chunk
from pretune.backbone.from_open_clip import wrap_open_clip
from pretune.backbone.loading import Backbone
from pretune.backbone.names import BackboneIdentity
from pretune.data.classes import arrange
from pretune.data.dataset import PLAIN_TEMPLATE, Example
from pretune.data.draw import Draw
from pretune.data.inspection import DECODING_THREADS, Picture
from pretune.errors import cause_of
from pretune.features.images import Images, ImageTowers
from pretune.features.needs import UNVARIED, Needs
from pretune.features.reader import BATCH, Job, View, ViewTransform
from pretune.features.texts import template_features
from pretune.parts.core.parameter import FROZEN_PROMPT, Params
from pretune.parts.core.registry import BUILT_IN
from pretune.parts.presets import PRESETS
from pretune.results import EpochScore, Provenance
from pretune.training.execution import Assignment, EpochReport, RunFailure, Workload
from pretune.training.sharing import SharedPasses, Work
from pretune.training.task import Split, Task
from pretune.training.trainer import Trainer
from pretune.training.workers import InProcessExecutor
from pretune.version import __version__

NAMES = ["annual crop", "forest", "herbaceous vegetation", "highway or road", "industrial buildings"]
NAMES += ["pasture land", "permanent crop land", "residential buildings", "river", "sea or lake"]
_SMALL = {
    "embed_dim": 64,
    "vision_cfg": {"image_size": 32, "patch_size": 16, "layers": 12, "width": 64, "head_width": 32},
    "text_cfg": {"context_length": 77, "vocab_size": 49408, "layers": 12, "width": 64, "heads": 2},
}

_DRAW, _EPOCHS, _RUNGS = Draw(16, 1), 50, (17, 33)
_ENCODERS: dict[str, list[Any]] = {
    "encoder": ["bilstm", "transformer", "mlp"],
    "bottleneck": [32, 64, 128, 256],
    "context_length": [4, 8, 16],
    "shared": [True, False],
    "residual": [True, False],
}

# A short schedule, and no dropout, since each device has random numbers of its own.
_SHORT: Params = {"epochs": 4, "batch_size": 8, "steps_per_shot": 2, "prototype_steps": 2, "dropout": 0.0}
_SHORT |= {"lora_dropout": 0.0, "skip_classes": False}
# Not the first context, or ProGrad's first step would follow a direction that is only rounding.
_TEMPLATE = "a picture of {}."
_OTHERS: dict[str, Params] = {
    "a Transformer a token": {"method": "pre", "encoder": "transformer", "shared": False},
    "an LSTM a token": {"method": "pre", "shared": False},
    "cross-attention": {"method": "coop", "fusion": "cross_attention"},
    "a linear head and a blend": {"method": "coop", "head": "linear", "blend": True},
}
# Of a result's difference from the CPU's, as a share of its size. Logits count by their spread over the classes.
_TOLERANCES = {"float32": 0.02, "bfloat16": 0.05, "float16": 0.02}

_WORKERS = 4

_Results = dict[str, Tensor]


def random_clip(*, small: bool) -> Backbone:
    """Return ViT-B/16, or a narrow model that is as deep, so that every preset fits it."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)  # open_clip's, that the weights are random
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = open_clip.create_model("ViT-B-16-quickgelu", **(_SMALL if small else {}))
    logging.disable(before)
    if small:
        open_clip.set_model_preprocess_cfg(model, open_clip.get_model_preprocess_cfg(model) | {"size": (32, 32)})
    stock = wrap_open_clip(model, open_clip.SimpleTokenizer())
    return Backbone(BackboneIdentity("random", "random"), stock.text, stock.image)


def random_files(count: int, side: int) -> list[Example]:
    """Return JPEG files of smooth colours, which decode about as fast as photos."""
    generator, files = np.random.default_rng(0), []
    for number in range(count):
        picture = Image.fromarray(generator.integers(0, 256, (12, 12, 3), np.uint8)).resize((side, side))
        picture.save(file := io.BytesIO(), "JPEG")
        files.append(Example(f"{number}.jpg", 0, file.getvalue()))
    return files


def pictured_task(backbone: Backbone, needs: Collection[Needs], shots: int) -> Task:
    """Return one of four base classes and two new ones, each a colour under noise, in every form that is needed."""
    generator, (width, height) = np.random.default_rng(0), backbone.image.preprocess.size
    colours = generator.uniform(40, 215, (6, 1, 3, 1, 1))

    def split(classes: int) -> Split:
        labels = np.arange(classes * shots) % classes
        pixels = colours[labels] + generator.normal(0, 25, (len(labels), 1, 3, height, width))
        clips = [*pixels.clip(0, 255).astype(np.uint8)]
        forms = Needs.of_all([*needs, Needs(features=True)])
        return Split([Images.of_clips(clips, forms, ImageTowers(backbone.image), CPU)], labels)

    classes = arrange(NAMES[:6], {}, NAMES[:4])
    wanted = {each.templates for each in needs if each.templates}
    texts = {templates: template_features(templates, classes.base, backbone.text).numpy() for templates in wanted}
    splits = split(4), split(6), split(6)
    return Task(classes, *splits, backbone.identity, "backbone", 1, Provenance(), backbone.image, texts)


def eurosat_sized_task(backbone: Backbone) -> Task:
    """Return random features in EuroSAT's numbers: 16 shots of 5 classes in 8 views, and 8,100 test images."""
    generator = np.random.default_rng(0)
    centres = generator.standard_normal((len(NAMES), backbone.text.feature_width), np.float32)

    def split(classes: int, each: int, views: int = 1) -> Split:
        labels = np.arange(classes * each) % classes
        features = centres[labels] + 4 * generator.standard_normal((views, len(labels), centres.shape[1]), np.float32)
        return Split([Images(view / np.linalg.norm(view, axis=1, keepdims=True)) for view in features], labels)

    splits = split(5, 16, views=8), split(10, 16), split(10, 810)
    return Task(arrange(NAMES, {}, "half"), *splits, backbone.identity, "backbone", 1, Provenance())


def images_a_second(backbone: Backbone, compute: Compute, batches: int) -> tuple[float, float]:
    """Return the rate from JPEG files of 256 pixels, with augmentation, and that of the tower on ready pixels."""
    files, transform = random_files(64, 256), ViewTransform(backbone.image.preprocess, 1, as_published=False)
    pictures = [Picture(file, hashlib.sha256(file.read()).hexdigest()) for file in files]
    views = [View(pictures[at % len(pictures)], "reference", at) for at in range(batches * BATCH[compute.device])]
    clips = [*map(transform.clip, views[: BATCH[compute.device]])]

    def bare() -> None:
        backbone.image.frozen_frames(clips, compute).cpu()

    bare()
    start = time.perf_counter()
    with ThreadPoolExecutor(DECODING_THREADS) as decoders:
        job = Job(views, ("features",))
        job.encoded(job.clips(transform, decoders), ImageTowers(backbone.image), compute)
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

    def shares_passes(self) -> bool:
        return all(run.shares for run in self._waiting)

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


@dataclass(frozen=True)
class Agreement:
    """How near one method came to the CPU's result, under one way of computing."""

    method: str
    way: str
    difference: float | None
    fault: str | None


def agreements(backbone: Backbone, best: Compute) -> Iterator[Agreement]:
    """Train each in full precision, alone and in a shared pass, and take one step in the device's own precision.

    A whole training would magnify the rounding of a lower precision, until a broken kernel could hide behind it.
    """
    full = replace(best, dtype=torch.float32)
    ways: dict[str, tuple[Compute, Callable[[Trainer], _Results]]] = {"float32": (full, _trained)}
    ways["shared passes"] = full, partial(_trained, shares=True)
    ways |= {} if best == full else {f"one step in {best.precision}": (best, _stepped)}
    for name, given in ({name: {"method": name} for name in PRESETS if name != FROZEN_PROMPT} | _OTHERS).items():
        schedule = {
            key: value for key, value in _SHORT.items() if key != "steps_per_shot" or key in PRESETS[given["method"]]
        }
        params = BUILT_IN.fill(BUILT_IN.configure(schedule | given), backbone.text.tokenizer, _TEMPLATE)
        task = pictured_task(backbone, BUILT_IN.parts_of(params).needs(), shots=4)
        trained = _trained(Trainer(params, task, backbone.text, seed=1))
        for way, (compute, result_of) in ways.items():
            expected = trained if compute == full else result_of(Trainer(params, task, backbone.text, seed=1))
            try:
                found = result_of(Trainer(params, task, backbone.text.to(compute), seed=1))
            except Exception as error:  # whatever it is, it belongs in the table
                yield Agreement(name, way, None, f"{type(error).__name__}: {cause_of(error)}")
                continue
            yield _agreement(name, way, found, expected, _TOLERANCES[compute.precision])


def _agreement(name: str, way: str, found: _Results, expected: _Results, tolerance: float) -> Agreement:
    kinds = [kind for kind in expected if kind in found and found[kind].shape == expected[kind].shape]
    differences = {kind: ((found[kind] - expected[kind]).norm() / expected[kind].norm()).item() for kind in kinds}
    faults = [f"its {kind} differ by {each:.0%}" for kind, each in differences.items() if not each <= tolerance]
    return Agreement(name, way, max(differences.values()), " and ".join(faults) or None)


def _trained(trainer: Trainer, *, shares: bool = False) -> _Results:
    def training() -> Work[None]:
        while not trainer.finished:
            yield from trainer.advancing(validate=False, shares=shares)

    SharedPasses(trainer.tower).finish(training())
    logits = trainer.evaluator.test_logits()  # before any free choice, which rounding could tip
    trainer.finish(trainer.advance())
    return {"logits": logits - logits.mean(dim=1, keepdim=True)}


def _stepped(trainer: Trainer) -> _Results:
    """Return the logits under the first weights, and those weights' gradients."""
    shots, logits = trainer.task.train, trainer.evaluator.test_logits()
    results = {"logits": logits - logits.mean(dim=1, keepdim=True)}
    if trainer.epochs:
        trainer.step(shots.views[0], torch.tensor(shots.labels, device=trainer.tower.compute.device))
        gradients = [weight.grad.flatten() for weight in trainer.model.parameters() if weight.grad is not None]
        results["gradients"] = torch.cat(gradients).cpu()
    trainer.finish(trainer.advance())
    return results


def encoding_agreement(backbone: Backbone, compute: Compute) -> Agreement:
    """Frozen features come by a way of their own, which on a Mac is all that its GPU does."""
    files, transform = random_files(8, 256), ViewTransform(backbone.image.preprocess, 1, as_published=False)
    clips = [transform.clip(View(Picture(file, hashlib.sha256(file.read()).hexdigest()))) for file in files]
    expected, found = ({"features": backbone.image.frozen_frames(clips, each).cpu()} for each in (CPU, compute))
    return _agreement("ViT-B/16", "encoding", found, expected, _TOLERANCES[compute.precision])


def run_selftest(compute: Compute, show: Callable[[str], None]) -> bool:
    """Return whether the device agreed with the CPU throughout."""
    show("| Check | Result |\n| --- | --- |")
    versions = f"pretune {__version__}, torch {torch.__version__}, Python {platform.python_version()}"
    show(f"| Device | {compute.name} in {compute.precision}, {os.cpu_count()} cores; {versions} |")
    by_way = defaultdict[str, list[Agreement]](list)
    backbone = random_clip(small=False)
    for each in (*agreements(random_clip(small=True), compute), encoding_agreement(backbone, compute)):
        by_way[each.way].append(each)
    for way, found in by_way.items():
        sound = [each.difference or 0 for each in found if not each.fault]
        within = f", within {max(sound):.1e}" if sound else ""
        show(f"| Against the CPU: {way} | {len(sound)} of {len(found)} agree{within} |")
    faults = [each for found in by_way.values() for each in found if each.fault]
    for each in faults:
        show(f"| **Fault**: {each.method}, {each.way} | {each.fault} |")
    for check, result in _speeds(backbone, compute):
        show(f"| {check} | {result} |")
    return not faults


def _speeds(backbone: Backbone, compute: Compute) -> Iterator[tuple[str, str]]:
    if on_gpu := compute.device == "cuda":
        tokens = tokens_a_chunk(backbone.text.width, backbone.text.layers, compute)
        yield "Cards", f"{local_cards()}, the first with {card_bytes() / 1e9:.0f} GB, for {tokens:,} tokens a pass"
        yield "A full pass of text", _full_pass(backbone, compute, tokens)
    whole, bare = images_a_second(backbone, compute, 16 if on_gpu or compute.has_mac_gpu else 3)
    yield "Encoding with ViT-B/16", f"{whole:,.1f} images a second from files, and {bare:,.1f} from ready pixels"
    few, many = (8, 48) if on_gpu else (4, 4)

    def rate(trials: float) -> str:
        return f"{trials:,.1f} a minute"

    yield "EuroSAT trials, one at a time", rate(trials_a_minute(backbone, compute, few, shares=False))
    yield "The same in shared passes", rate(trials_a_minute(backbone, compute, many, shares=True))
    if on_gpu:
        yield f"The same on {_WORKERS} workers", rate(trials_a_minute_on_workers(compute, many, _WORKERS))
        yield "Kernels that needed a C compiler", _compiled_kernels()


def _full_pass(backbone: Backbone, compute: Compute, tokens: int) -> str:
    """It must leave room for three more workers."""
    tower = backbone.text.to(compute)
    chunk = tower.prepare([(-1, -2, -3, -4, *range(at % 999 + 1, at % 999 + 8)) for at in range(tokens // 8)])[0]
    torch.cuda.reset_peak_memory_stats()
    tower.encode([chunk], torch.zeros(4, tower.width, device=compute.device, requires_grad=True)).sum().backward()
    return f"{torch.cuda.max_memory_allocated() / card_bytes():.0%} of the card, which should be under 25%"


def _compiled_kernels() -> str:
    loaded = [name for name in sys.modules if name.startswith("torch._native.") and name.endswith("triton_kernels")]
    return ", ".join(loaded) or "None"
