"""Train one configuration on fewer views than epochs, and in bfloat16, each beside the exact run of the same seed.

python benchmarks/approximations.py DATA [--seeds 4]
"""

import argparse
import random
from dataclasses import replace
from functools import cache
from statistics import fmean, stdev

from pretune.config.request import load_definition
from pretune.observer import Observer
from pretune.parts.core.parameter import Params
from pretune.parts.core.registry import BUILT_IN
from pretune.process import keep_freed_memory
from pretune.search.preparation import Inputs
from pretune.training.trainer import Trainer

# The anchor makes runs steady enough for a few seeds to show a difference.
PARAMS: Params = {"method": "pre", "epochs": 25, "regularizer": "anchor", "lr": 0.02}
EXACT = (25, "float32")
ROWS = (EXACT, (8, "float32"), (4, "float32"), (1, "float32"), (25, "bfloat16"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--backbone", default="hf-hub:google/siglip-base-patch16-224")
    parser.add_argument("--seeds", type=int, default=4)
    arguments = parser.parse_args()
    keep_freed_memory()

    @cache
    def test_hs(views: int, precision: str) -> list[float]:
        given = {"data": arguments.data, "backbone": arguments.backbone, "views": "all", "precision": precision}
        inputs = Inputs(load_definition(None, given | PARAMS), Observer()).first
        [draw], tower = inputs.definition.settings.draws, inputs.backbone.text.to(inputs.compute)
        [task], scores = inputs.tasks([draw])[draw].values(), []
        for seed in range(arguments.seeds):
            taken = random.Random(seed).sample(task.train.views, EXACT[0])[:views]  # so that seeds differ in these too
            fewer = replace(task, train=replace(task.train, views=taken))
            trainer = Trainer(inputs.fill(BUILT_IN.configure(PARAMS)), fewer, tower, seed)
            while trainer.epoch < trainer.epochs - 1:
                trainer.advance(validate=False)
            scores.append(trainer.finish(trainer.advance()).test.h or 0)
        return scores

    print("| Views | Precision | Test H by seed | Mean | Less the exact run's, mean ± sd |")
    for views, precision in ROWS:
        ours = test_hs(views, precision)
        gaps = [each - exact for each, exact in zip(ours, test_hs(*EXACT), strict=True)]
        each, gap = ", ".join(f"{score:.1f}" for score in ours), f"{fmean(gaps):+.1f} ± {stdev(gaps):.1f}"
        print(f"| {views} | {precision} | {each} | {fmean(ours):.1f} | {gap} |", flush=True)


if __name__ == "__main__":
    main()
