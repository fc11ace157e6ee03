"""Time the command's start, and then a long search whose model is so small that Ray, Optuna and MLflow are its cost.

python benchmarks/overhead.py [--trials 1000]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import psutil
from workload import median_seconds, saved_model

from pretune.config.request import load_definition
from pretune.observer import Observer
from pretune.search import driver
from pretune.store.run import Run

_TINY = {
    "embed_dim": 8,
    "vision_cfg": {"image_size": 8, "layers": 1, "width": 8, "head_width": 8, "patch_size": 8},
    "text_cfg": {"context_length": 32, "vocab_size": 49408, "width": 8, "heads": 1, "layers": 1},
}
_STRETCH = 100


class Stopwatch(Observer):
    """The times include the trials' own training, so they are upper bounds."""

    _since = 0.0

    def update(self, run: Run) -> None:
        if run.state == "running":
            return
        if run.role == "trial" and (run.number + 1) % _STRETCH == 0:
            seconds, memory = (time.perf_counter() - self._since) / _STRETCH, psutil.Process().memory_info().rss
            print(
                f"| {run.number + 2 - _STRETCH} to {run.number + 1} | {seconds:.3f} s | {memory / 1e6:.0f} MB |",
                file=sys.__stdout__,
                flush=True,
            )
        elif run.role == "trial":
            return
        self._since = time.perf_counter()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000)
    trials = parser.parse_args().trials
    for arguments in (["--help"], ["check", "--space", "pre"]):
        run = partial(subprocess.run, [sys.executable, "-m", "pretune", *arguments], capture_output=True, check=True)
        print(f"pretune {arguments[0]}: {median_seconds(run, 7):.2f} s")
    print("| Trials | A trial | The driver's memory |")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["PRETUNE_CACHE"] = folder
        given = {"backbone": saved_model(Path(folder, "model"), _TINY), "trials": trials, "concurrency": 1}
        given |= {"epochs": 6, "shots": 2, "encoder": ["none", "mlp"], "shared": True, "resources.cpu": 1}
        driver.search(load_definition("pre", given), Path(folder, "out"), None, Stopwatch())


if __name__ == "__main__":
    main()
