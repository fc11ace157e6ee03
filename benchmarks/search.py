"""Time a search of 64 trials, beside the plain loop and beside the script that an expert would write.

python benchmarks/search.py DATA [--plain-epochs 50]

The work is frozen in `search-work.json`: the configurations and stopping epochs that the first release's search gave.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import open_clip
import torch
from baseline import PlainLoop
from torch import Tensor
from workload import class_names, median_seconds, saved_model, trainer_for

from pretune import cli
from pretune.backbone.compute import best_compute
from pretune.config.request import load_definition
from pretune.data.inspection import Picture
from pretune.features.reader import View, ViewTransform
from pretune.observer import Observer
from pretune.parts.schedule import scheduled_rate
from pretune.process import keep_freed_memory
from pretune.results import EpochScore
from pretune.search.queue import SearchQueue
from pretune.search.selecting import check_data
from pretune.training.execution import Assignment

TRIALS, EPOCHS, _BATCH, _TEST_BATCH = 64, 50, 32, 100
# A fixed definition, so that a better shipped space does not change the work that is timed.
SPACE = Path(__file__).with_name("search-space.yaml")


WORK = json.loads(Path(__file__).with_name("search-work.json").read_text())
_CLASSES, _STEPS_AN_EPOCH, _EXPERT_STEPS = 5, 2, 2


def replay(data: str, backbone: str, out: str) -> None:
    """Run the real command, with only the choice of trials and of where they stop taken from the file."""

    def goes_on(queue: SearchQueue, run: Assignment, point: EpochScore) -> bool:
        return run.key[0] != "trial" or point.epoch < WORK[run.key[1]]["epochs"]

    SearchQueue.goes_on = goes_on  # type: ignore[assignment, method-assign]
    enqueued = json.dumps([each["params"] for each in WORK])
    sys.argv[1:] = ["search", f"--space={SPACE}", f"--data={data}", f"--backbone={backbone}", f"--out={out}", "--json"]
    sys.argv += [f"--trials={TRIALS}", f"--set=epochs={EPOCHS}", f"--set=enqueue={enqueued}"]
    cli.main()


def search(data: str, backbone: str, cache: Path, out: Path) -> float:
    command = [sys.executable, __file__, data, "--replay", backbone, str(out)]
    start = time.perf_counter()
    printed = subprocess.check_output(command, env=os.environ | {"PRETUNE_CACHE": str(cache)})
    seconds, trials = time.perf_counter() - start, json.loads(printed)["trials"]
    for trial, wanted in zip(trials, WORK, strict=True):
        assert trial["epochs"] == wanted["epochs"]
        assert trial["params"].items() >= wanted["params"].items()
    return seconds


def expert_script(backbone: str) -> float:
    """Stock open_clip on cached features, for the same trials and epochs, each scored once at its end.

    Each trial's steps are extrapolated from two of them. Loading the model and making the encoders are not counted.
    """
    compute, seconds = best_compute(), 0.0
    model = open_clip.create_model(backbone, device=compute.device).eval().requires_grad_(False)
    times: dict[str, float] = {}
    for trial in WORK:
        # Under another optimiser than SGD, the encoder stays as torch has it. The loop brings its own.
        given = trial["params"] | {"lr": 0.002, "residual": True, "optimizer": "adamw"}
        if str(given) not in times:
            trainer = trainer_for(model, _CLASSES, compute, method="pre", **given)
            loop, train = PlainLoop(model, trainer, class_names(_CLASSES), compute), trainer.task.train
            features, labels = (
                torch.tensor(each, device=compute.device) for each in (train.views[0].features, train.labels)
            )
            (step := partial(loop.step, torch.empty(0), labels, features))()
            times[str(given)] = median_seconds(step, _EXPERT_STEPS)
        seconds += times[str(given)] * _STEPS_AN_EPOCH * trial["epochs"]
    with torch.no_grad():
        return seconds + TRIALS * 2 * median_seconds(partial(loop.logits, torch.empty(0), features), 3)


def plain_run(data: str, backbone: str, epochs: int) -> float:
    """Train PRE on a fresh view every epoch, and test it on both halves. Loading the model is not counted.

    With fewer epochs than a trial has, the others are extrapolated.
    """
    selection = check_data(load_definition(None, {"data": data}), Observer()).accepted(Observer().note)
    compute, classes = best_compute(), selection.classes
    model = open_clip.create_model(backbone, device=compute.device).eval().requires_grad_(False)
    trainer = trainer_for(model, classes.base_count, compute, method="pre")
    assert trainer.task.image_tower
    transform = ViewTransform(trainer.task.image_tower.preprocess, 1, as_published=False)

    def pixels(pictures: list[Picture], augment: str = "none", view: int = 0) -> Tensor:
        clips = np.concatenate([transform.clip(View(picture, augment, view)) for picture in pictures])
        return transform.preprocess.normalise(torch.tensor(clips, device=compute.device))

    start, loop = time.perf_counter(), PlainLoop(model, trainer, classes.base, compute)
    for epoch in range(1, epochs + 1):
        loop.optimizer.param_groups[0]["lr"] = scheduled_rate(epoch, EPOCHS, 0.002)
        for rows in torch.randperm(len(selection.shots)).split(_BATCH)[: max(1, len(selection.shots) // _BATCH)]:
            batch = [selection.shots[row] for row in rows]
            labels = torch.tensor([each.example.label for each in batch], device=compute.device)
            loop.step(pixels(batch, "reference", epoch), labels)
    skipped = (time.perf_counter() - start) * (EPOCHS / epochs - 1)
    for new, names in enumerate((classes.base, classes.new)):
        half = [each for each in selection.test if (each.example.label >= classes.base_count) == new]
        trainer.model.eval()
        loop = PlainLoop(model, trainer, names, compute)
        for first in range(0, len(half), _TEST_BATCH):
            with torch.no_grad():
                loop.logits(pixels(half[first : first + _TEST_BATCH])).argmax(dim=1).cpu()
    return time.perf_counter() - start + skipped


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--plain-epochs", type=int, default=EPOCHS)
    parser.add_argument("--replay", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.replay:
        replay(arguments.data, *arguments.replay)
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as scratch:
        backbone, folder = saved_model(Path(scratch, "model")), Path(scratch)
        empty, full = (search(arguments.data, backbone, folder / "cache", folder / out) for out in ("empty", "full"))
        print(f"pretune: {empty:.0f} s from an empty cache, and {full:.0f} s with a full one", flush=True)
        one = plain_run(arguments.data, backbone, arguments.plain_epochs)
        ratios = " and ".join(f"{TRIALS * one / ours:.0f}" for ours in (empty, full))
        print(f"The plain loop: {one:.0f} s a run. {TRIALS} runs take {ratios} times as long", flush=True)
        expert = expert_script(backbone)
        print(f"The expert's script: {expert:.0f} s, which is {expert / full:.1f} times as long as with a full cache")


if __name__ == "__main__":
    main()
