"""Train a space's random configurations in full, and measure how well each way of choosing among them would do.

python benchmarks/selection.py DATA LOG [--space anchor] [--configurations 20]

LOG keeps the runs, so the same command goes on, or only prints the figures again.
"""

import argparse
import json
import random
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from scipy import stats

from pretune.config.request import load_definition
from pretune.config.space import Choice
from pretune.observer import Observer
from pretune.process import keep_freed_memory
from pretune.search.preparation import Inputs
from pretune.seeds import derive_seed
from pretune.training.group import TrainerGroup

CURVE_EPOCHS = (5, 9, 10, 13, 17, 19, 20)


def read_log(log: Path) -> list[dict[str, Any]]:
    return [*map(json.loads, log.read_text().splitlines())] if log.exists() else []


def train(data: str, log: Path, space: str, count: int) -> None:
    definition = load_definition(space, {"data": data, "select_on": "base_folds", "confirm": False})
    inputs, [draw] = Inputs(definition, Observer()).first, definition.settings.draws
    tasks, tower = inputs.tasks([draw])[draw], inputs.backbone.text.to(inputs.compute)
    for number in range(len(read_log(log)), count):
        generator, seed = random.Random(number), derive_seed(draw.seed, number)
        choices = {
            name: generator.choice(each.values)
            for name, each in definition.space.searched.items()
            if isinstance(each, Choice)
        }
        every = [*definition.space.configurations(generator)]
        params = inputs.fill(
            next(each for each in every if all(each.get(name, value) == value for name, value in choices.items()))
        )
        whole, folds = (
            TrainerGroup(params, tasks, tower, seed),
            TrainerGroup(params, tasks, tower, seed, fold_seed=draw.seed, whole=False),
        )
        curve = [whole.advance(CURVE_EPOCHS) for _ in range(params["epochs"])]
        *_, held_out = (folds.advance() for _ in range(params["epochs"]))
        [product] = whole.results().values()
        run = {
            "params": params,
            "curve": {point.epoch: point.objective for point in curve if point.objective is not None},
            "val": asdict(product.val),
            "folds": asdict(held_out.val or product.val),
            "test": asdict(product.test),
        }
        with log.open("a") as file:
            print(json.dumps(run), file=file)


def correlation(ours: list[float], truth: list[float]) -> str:
    """Return Spearman's, with a 95% interval from resampling the configurations."""
    interval = stats.bootstrap(
        (ours, truth), lambda a, b: stats.spearmanr(a, b)[0], paired=True, method="percentile", n_resamples=2000, rng=0
    ).confidence_interval
    return f"{stats.spearmanr(ours, truth)[0]:.2f} ({interval.low:.2f} to {interval.high:.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("log", type=Path)
    parser.add_argument("--space", default="anchor")
    parser.add_argument("--configurations", type=int, default=20)
    arguments = parser.parse_args()
    keep_freed_memory()
    if len(read_log(arguments.log)) < arguments.configurations:
        train(arguments.data, arguments.log, arguments.space, arguments.configurations)
    runs = read_log(arguments.log)
    new, h = ([run["test"][part] for run in runs] for part in ("new", "h"))
    print(f"{len(runs)} configurations. Test H: mean {fmean(h):.1f}, best {max(h):.1f}")
    print("| Chosen on | With test New | With test H | Test H of its choice |")
    for mode, part in (("val", "h"), ("val", "new"), ("val", "base"), ("folds", "h"), ("folds", "new")):
        ours = [run[mode][part] for run in runs]
        print(f"| {mode} {part} | {correlation(ours, new)} | {correlation(ours, h)} | {h[np.argmax(ours)]:.1f} |")


if __name__ == "__main__":
    main()
