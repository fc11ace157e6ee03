"""Train every configuration of `replay/space.yaml` in full, and keep its curve, its test score and its time.

python benchmarks/run_table.py DATA TABLE

The same command goes on with an unfinished TABLE. Times are those of one thread, and leave validation out.
"""

import argparse
import json
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from pretune.config.request import load_definition
from pretune.config.space import Choice
from pretune.observer import Observer
from pretune.process import keep_freed_memory
from pretune.results import DivergedError
from pretune.search.preparation import Inputs
from pretune.seeds import derive_seed
from pretune.training.trainer import Trainer

SPACE = Path(__file__).with_name("replay") / "space.yaml"
RATES = tuple(round(0.002 * 3**power, 5) for power in range(-2, 4))
"""Each stands for an equal part of the range, and one is the published rate."""


def read_table(table: Path) -> list[dict[str, Any]]:
    return [*map(json.loads, table.read_text().splitlines())] if table.exists() else []


def trained(trainer: Trainer) -> dict[str, Any]:
    """A run that diverges has a short curve, and no test score."""
    curve, seconds, test = [], 0.0, None
    try:
        while not trainer.finished:
            start = time.thread_time()
            trainer.advance(validate=False)
            seconds += time.thread_time() - start
            curve.append(round(trainer.evaluator.validate().objective(), 5))
        test = trainer.evaluator.test().score.h
    except DivergedError:
        pass
    return {"curve": curve, "test": test, "seconds": round(seconds, 2)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("table", type=Path)
    arguments = parser.parse_args()
    keep_freed_memory()
    torch.set_num_threads(1)
    definition = load_definition(SPACE, {"data": arguments.data, "device": "cpu"})
    inputs, [draw] = Inputs(definition, Observer()).first, definition.settings.draws
    [task] = inputs.tasks([draw])[draw].values()
    space = replace(definition.space, searched=definition.space.searched | {"lr": Choice(RATES)})
    for number, params in [*enumerate(space.cells())][len(read_table(arguments.table)) :]:
        trainer = Trainer(inputs.fill(params), task, inputs.backbone.text, derive_seed(draw.seed, number))
        row = {"params": {name: params[name] for name in space.searched if name in params}} | trained(trainer)
        with arguments.table.open("a") as file:
            print(json.dumps(row, separators=(",", ":")), file=file)


if __name__ == "__main__":
    main()
