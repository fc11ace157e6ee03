"""Time a search of 64 trials from an empty cache, and one run of the plain loop on the same data and model.

python benchmarks/search.py DATA
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import open_clip
import torch
from baseline import PlainLoop
from torch import Tensor
from workload import saved_model, trainer_for

from pretune.allocator import keep_freed_memory
from pretune.backbone.compute import best_compute
from pretune.config.editions import earlier_file
from pretune.config.layers import SHIPPED
from pretune.config.spec import load_spec
from pretune.data.inspection import Picture
from pretune.features.views import Framing, View
from pretune.parts.schedule import scheduled_rate
from pretune.runs.observer import Observer
from pretune.search.selecting import check_data

TRIALS, EPOCHS, _BATCH, _TEST_BATCH = 64, 50, 32, 100
# A fixed definition, so that a better shipped space does not change the work that is timed.
SPACE = earlier_file(SHIPPED / "encoders.yaml", 1)


def search(data: str, backbone: str, folder: Path) -> float:
    command = [sys.executable, "-m", "pretune", "search", f"--space={SPACE}", f"--data={data}", "--json"]
    command += [f"--backbone={backbone}", f"--trials={TRIALS}", f"--set=epochs={EPOCHS}", f"--out={folder / 'out'}"]
    start = time.perf_counter()
    printed = subprocess.check_output(command, env=os.environ | {"PRETUNE_CACHE": str(folder / "cache")})
    seconds, trials = time.perf_counter() - start, json.loads(printed)["trials"]
    states, epochs = Counter(trial["state"] for trial in trials), sum(trial["epochs"] for trial in trials)
    print(f"pretune: {seconds:.0f} s for {dict(states)}, {epochs} epochs in all", flush=True)
    return seconds


def plain_run(data: str, backbone: str) -> float:
    """Train PRE on a fresh view every epoch, and test it on both halves. Loading the model is not counted."""
    selection = check_data(load_spec(None, {"data": data}), Observer()).accepted(Observer().note)
    compute, classes = best_compute(), selection.classes
    model = open_clip.create_model(backbone, device=compute.device).eval().requires_grad_(False)
    trainer = trainer_for(model, classes.base_count, compute, method="pre")
    assert trainer.task.image_tower
    framing = Framing(trainer.task.image_tower.preprocess, 1, as_published=False)

    def pixels(pictures: list[Picture], augment: str = "none", view: int = 0) -> Tensor:
        clips = np.concatenate([framing.clip(View(picture, augment, view)) for picture in pictures])
        return framing.preprocess.normalise(torch.tensor(clips, device=compute.device))

    start, loop = time.perf_counter(), PlainLoop(model, trainer, classes.base, compute)
    for epoch in range(1, EPOCHS + 1):
        loop.optimizer.param_groups[0]["lr"] = scheduled_rate(epoch, EPOCHS, 0.002)
        for rows in torch.randperm(len(selection.shots)).split(_BATCH)[: max(1, len(selection.shots) // _BATCH)]:
            batch = [selection.shots[row] for row in rows]
            labels = torch.tensor([each.example.label for each in batch], device=compute.device)
            loop.step(pixels(batch, "reference", epoch), labels)
    for new, names in enumerate((classes.base, classes.new)):
        half = [each for each in selection.test if (each.example.label >= classes.base_count) == new]
        trainer.model.eval()
        loop = PlainLoop(model, trainer, names, compute)
        for first in range(0, len(half), _TEST_BATCH):
            with torch.no_grad():
                loop.logits(pixels(half[first : first + _TEST_BATCH])).argmax(dim=1).cpu()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    data = parser.parse_args().data
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as folder:
        backbone = saved_model(Path(folder, "model"))
        ours, one = search(data, backbone, Path(folder)), plain_run(data, backbone)
    print(f"The plain loop: {one:.0f} s for one run. Extrapolated to {TRIALS}, {TRIALS * one / ours:.0f} times as long")


if __name__ == "__main__":
    main()
