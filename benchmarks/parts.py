"""Time heads and blending beside their host, and TCP and the temporal heads beside the plain loop of `baseline.py`."""

from typing import Any

import numpy as np
import torch
from baseline import PlainLoop
from workload import FRAMES, class_names, median_seconds, random_model, step_of, trainer_for

from pretune.backbone.compute import CPU
from pretune.process import keep_freed_memory
from pretune.training.trainer import Trainer

_CLASSES, _SHOTS = 50, 16
_HOST: dict[str, Any] = {"method": "kgcoop", "batch_size": 32}
_ADDED: list[dict[str, Any]] = [
    {},
    {"blend": True},
    *({"head": head} for head in ("gda", "tip_adapter", "linear", "clap", "dept")),
]
# A plain step on a published batch of videos would take minutes, and its time is in proportion to the batch.
_BESIDE_THE_PLAIN_LOOP: list[dict[str, Any]] = [
    {"method": "tcp", "regularizer": "none"},
    *({"method": method, "batch_size": 4} for method in ("actionclip", "xclip", "a5")),
]


def beside_the_host(model: Any) -> None:
    steps = [step_of(trainer_for(model, _CLASSES, CPU, **_HOST, **added)) for added in _ADDED]
    # In turns, since a machine's speed drifts.
    seconds = np.median([[median_seconds(step, 1) for step in steps] for _ in range(12)], axis=0)
    print("| KgCoOp with | A step | To the host's | Fitting, once | A validation, with its choices |")
    for added, own in zip(_ADDED, seconds, strict=True):
        fitting, validating = _after_training(trainer_for(model, _CLASSES, CPU, _SHOTS, **_HOST, **added))
        print(f"| {added} | {own:.3f} s | {own / seconds[0]:.2f} | {fitting:.2f} s | {validating:.2f} s |", flush=True)


def _after_training(trainer: Trainer) -> tuple[float, float]:
    evaluator = trainer.evaluator
    return median_seconds(evaluator.scorer, 1), median_seconds(evaluator.validate, 1)


def beside_the_plain_loop(model: Any, given: dict[str, Any]) -> str:
    trainer = trainer_for(model, _CLASSES, CPU, **given)
    plain = PlainLoop(model, trainer_for(model, _CLASSES, CPU, **given), class_names(_CLASSES), CPU)
    labels, is_video = torch.tensor(trainer.task.train.labels), given["method"] != "tcp"
    pixels = torch.zeros(len(labels), *[FRAMES] * is_video, 3, 224, 224)
    slow = median_seconds(lambda: plain.step(pixels, labels), 3)
    fast = median_seconds(step_of(trainer), 11)
    return f"| {given['method']}, batch {len(labels)} | {slow:.1f} s | {fast:.3f} s | {slow / fast:.0f} |"


def main() -> None:
    keep_freed_memory()
    model = random_model("clip")
    print(f"B/16, float32, {_CLASSES} classes, {torch.get_num_threads()} threads\n")
    beside_the_host(model)
    print("\n| Step | Plain | pretune | Ratio |")
    for given in _BESIDE_THE_PLAIN_LOOP:
        print(beside_the_plain_loop(model, given), flush=True)


if __name__ == "__main__":
    main()
