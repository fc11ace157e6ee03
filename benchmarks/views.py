"""Train the same configurations on fewer views than epochs, and compare each with a fresh view every epoch.

python benchmarks/views.py DATA [--seeds 3]
"""

import argparse
import random
from dataclasses import replace
from statistics import fmean, stdev

from pretune.prompts.methods import configure
from pretune.search.observer import Observer
from pretune.search.preparation import load_inputs
from pretune.search.spec import load_spec
from pretune.training.trainer import Trainer

# The anchor makes runs steady enough for a few seeds to show a difference.
PARAMS = {"method": "pre", "epochs": 25, "regularizer": "anchor", "lr": 0.02}
VIEWS = (25, 8, 4, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--backbone", default="hf-hub:google/siglip-base-patch16-224")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    spec = load_spec(None, {"data": arguments.data, "backbone": arguments.backbone, "views": "all", **PARAMS})
    inputs, [draw] = load_inputs(spec, Observer()), spec.settings.draws
    [task], tower = inputs.tasks([draw])[draw].values(), inputs.backbone.text.to(inputs.compute)

    def test_h(views: int, seed: int) -> float:
        taken = random.Random(seed).sample(task.train.views, VIEWS[0])[:views]  # so that seeds differ in these too
        fewer = replace(task, train=replace(task.train, views=taken))
        trainer = Trainer(inputs.fill(configure(PARAMS)), fewer, tower, seed)
        while trainer.epoch < trainer.epochs - 1:
            trainer.advance(validate=False)
        return trainer.product(trainer.advance()).outcome.test.h or 0

    print("| Views | Test H by seed | Mean | Less that of 25 views |")
    scores: dict[int, list[float]] = {}
    for views in VIEWS:
        ours = scores[views] = [test_h(views, seed) for seed in range(arguments.seeds)]
        gaps = [each - other for each, other in zip(ours, scores[VIEWS[0]], strict=True)]
        each = ", ".join(f"{score:.1f}" for score in ours)
        print(f"| {views} | {each} | {fmean(ours):.1f} | {fmean(gaps):+.1f} ± {stdev(gaps):.1f} |", flush=True)


if __name__ == "__main__":
    main()
