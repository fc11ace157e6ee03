"""Measure the process's peak memory over steps at batch 32 on many classes, on the CPU, the whole model loaded.

python benchmarks/memory.py {clip,siglip} [--classes 1000] [--method cocoop] [--steps 3]
"""

import argparse
import logging
import resource
import sys
import time

import torch
from torch.nn import functional
from workload import ARCHITECTURES, BATCH, class_names, random_model, trainer_for

from pretune.backbone.compute import CPU


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family", choices=ARCHITECTURES)
    parser.add_argument("--classes", type=int, default=1000)
    parser.add_argument("--method", choices=["pre", "cocoop"], default="pre")
    parser.add_argument("--steps", type=int, default=3)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    model = random_model(arguments.family)
    features = functional.normalize(model.encode_image(torch.randn(BATCH, 3, 224, 224)), dim=-1)
    labels = torch.randint(arguments.classes, (BATCH,))
    trainer = trainer_for(arguments.method, model, class_names(arguments.classes), features, labels, CPU)
    start = time.perf_counter()
    for _ in range(arguments.steps):
        trainer.step(trainer.task.train.views[0], labels)
    seconds = (time.perf_counter() - start) / arguments.steps
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"{arguments.family}, {arguments.classes} classes: {peak / 1e9:.2f} GB at the peak, {seconds:.1f} s a step")


if __name__ == "__main__":
    main()
