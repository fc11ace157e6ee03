"""Make the table of runs: each candidate in `portfolio/candidates.yaml`, on each development set and three draws.

python benchmarks/candidates.py SETS TABLE [--only SET...] [--draws N] [--towers] [--folds]

SETS is from `development_sets.py --for-searches`. TABLE is a folder, and the same command goes on with an unfinished
one. Each run keeps its logits, so that `portfolio.py` can judge ensembles without training. Times are those of one
thread. Candidates that differ only in a head or a blend are trained once, and each is charged for that training.

--towers runs the candidates that tune the image tower, in place of the others. --folds adds the scores on folds of the
base classes, for the candidates that `portfolio.py rules` reads.
"""

import argparse
import hashlib
import json
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from torch.nn import functional

from pretune.backbone.text_tower import TextTower
from pretune.config.request import load_definition
from pretune.data.draw import Draw
from pretune.features.texts import template_features
from pretune.observer import Observer
from pretune.parts.core.parameter import Params
from pretune.parts.core.registry import BUILT_IN
from pretune.process import keep_freed_memory
from pretune.search.preparation import Inputs
from pretune.seeds import derive_seed
from pretune.training.task import Task, folds_of
from pretune.training.trainer import Trainer

CANDIDATES = yaml.safe_load(Path(__file__).with_name("portfolio").joinpath("candidates.yaml").read_text())
_AFTER_TRAINING = ("head", "blend", "kernel_", "gda_", "unseen_")


def named(group: str) -> dict[str, Params]:
    """Return a group's candidates. Each of the `prompts` comes with each of the `endings`."""
    if group != "members":
        return dict(CANDIDATES[group])
    endings = CANDIDATES["endings"].items()
    return {f"{name}+{end}": given | more for name, given in CANDIDATES["prompts"].items() for end, more in endings}


def trained(params: Params, task: Task, tower: TextTower, seed: int, states: Path) -> tuple[Trainer, float]:
    """Return it at its last epoch, and the seconds that this took when it was first trained."""
    own = {name: value for name, value in params.items() if not name.startswith(_AFTER_TRAINING)}
    own |= {
        "template": params.get("template", task.template),
        "description_weight": 0,
        "dept": params.get("head") == "dept",
    }
    digest = hashlib.sha256(json.dumps(own, sort_keys=True).encode()).hexdigest()[:12]
    file, start = states / f"{digest}.pt", time.process_time()
    trainer = Trainer(params, task, tower, derive_seed(seed, digest))
    if file.exists():
        state, seconds = torch.load(file)
        trainer.model.load_state_dict(state)
        trainer.epoch = trainer.epochs
        return trainer, seconds
    while not trainer.finished:
        trainer.advance(validate=False)
    seconds = time.process_time() - start
    states.mkdir(parents=True, exist_ok=True)
    torch.save((trainer.model.state_dict(), seconds), file)
    return trainer, seconds


def scored(trainer: Trainer, seconds: float) -> dict[str, Any]:
    """The drift is one less the mean cosine between the base classes' learned features and the frozen model's."""
    task, evaluator, start = trainer.task, trainer.evaluator, time.process_time()
    objective = evaluator.validate().objective()
    test = evaluator.test_logits()
    seconds += time.process_time() - start
    scorer = evaluator.scorer()
    with torch.no_grad():
        text, frozen = scorer.shared_text, template_features([task.template], task.classes.base, trainer.tower)
    return {
        "val": torch.cat([*scorer.logits(task.val.views[0])]).numpy(),
        "test": test.numpy(),
        "text": text.numpy(),
        "val_labels": task.val.labels,
        "test_labels": task.test.labels,
        "base_count": task.classes.base_count,
        "objective": objective,
        "drift": 1 - functional.cosine_similarity(text[: len(frozen)], frozen).mean().item(),
        "seconds": seconds,
    }


def on_folds(params: Params, task: Task, tower: TextTower, seed: int) -> dict[str, Any]:
    """Return each fold's validation logits. Its held-out classes come last."""
    found: dict[str, Any] = {}
    for number, fold in enumerate(folds_of(task, seed)):
        trainer = Trainer(
            params, replace(fold, provenance=replace(fold.provenance, select_on="base_folds")), tower, seed
        )
        while not trainer.finished:
            trainer.advance(validate=False)
        logits = torch.cat([*trainer.evaluator.scorer().logits(fold.val.views[0])]).numpy()
        found |= {f"val{number}": logits, f"labels{number}": fold.val.labels, f"base{number}": fold.classes.base_count}
    return found


def inputs_for(data: Path, given: Params, draws: list[Draw], *, folds: bool) -> Inputs:
    settings = CANDIDATES["settings"] | {
        "data": str(data),
        "device": "cpu",
        "sampler": "grid",
        "seeds": [draw.seed for draw in draws],
    }
    return Inputs(load_definition(None, settings | given | ({"select_on": "base_folds"} if folds else {})), Observer())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", type=Path)
    parser.add_argument("table", type=Path)
    parser.add_argument("--only", nargs="+")
    parser.add_argument("--draws", type=int, default=3)
    parser.add_argument("--towers", action="store_true")
    parser.add_argument("--folds", action="store_true")
    arguments = parser.parse_args()
    keep_freed_memory()
    torch.set_num_threads(1)
    groups = ["towers"] if arguments.towers else ["tuned"] if arguments.folds else ["presets", "tuned", "members"]
    candidates = {name: given for group in groups for name, given in named(group).items()}
    draws = [Draw(16, seed) for seed in range(1, arguments.draws + 1)]
    for data in sorted(arguments.sets.iterdir()):
        base_count = (len([*(data / "train").iterdir()]) + 1) // 2
        if (arguments.only and data.name not in arguments.only) or (arguments.folds and base_count < 4):
            continue
        needing_most = CANDIDATES["needs"]["towers" if arguments.towers else "others"]
        inputs = inputs_for(data, needing_most, draws, folds=arguments.folds).first
        for draw, tasks in inputs.tasks(draws).items():
            [task], folder = tasks.values(), arguments.table / data.name / str(draw.seed)
            for name, given in candidates.items():
                if (file := folder / f"{name}{'.folds' * arguments.folds}.npz").exists():
                    continue
                params, tower = inputs.fill(BUILT_IN.configure(given)), inputs.backbone.text
                params = {key: value for key, value in params.items() if key not in ("augment", "views")}
                if arguments.folds:
                    np.savez(file, **on_folds(params, task, tower, draw.seed))
                else:
                    np.savez(file, **scored(*trained(params, task, tower, draw.seed, folder / "states")))
        print(data.name, flush=True)


if __name__ == "__main__":
    main()
