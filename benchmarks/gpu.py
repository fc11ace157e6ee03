"""Time whole PRE trials of 50 epochs on a GPU, with and without CUDA graphs, beside the mixed-precision plain loop.

python benchmarks/gpu.py [--epochs 50]

Without a GPU it runs on the CPU, where graphs do nothing.
"""

import argparse
from typing import Any

import torch
from baseline import PlainLoop
from workload import class_names, median_seconds, random_model, trainer_for

from pretune.backbone.compute import best_compute

_SHOTS, _BATCH = 16, 32


def row(model: Any, classes: int, epochs: int) -> str:
    def trial(graphs: bool) -> float:
        trainers = [
            trainer_for(model, classes, best_compute(None, graphs), _SHOTS, method="pre", epochs=epochs)
            for _ in range(3)
        ]

        def train() -> None:
            trainer = trainers.pop()
            for epoch in range(1, epochs + 1):
                trainer.advance(validate=epoch == epochs)

        return median_seconds(train, len(trainers))

    compute, steps = best_compute(), epochs * (classes * _SHOTS // _BATCH)
    plain = PlainLoop(model, trainer_for(model, classes, compute, method="pre"), class_names(classes), compute)
    pixels = torch.randn(_BATCH, 3, 224, 224, device=compute.device)
    labels = torch.arange(_BATCH, device=compute.device) % classes
    baseline = steps * median_seconds(lambda: plain.step(pixels, labels), 21 if pixels.is_cuda else 1)
    cells = (f"{seconds:.2f} s, {baseline / seconds:.0f} times" for seconds in map(trial, (False, True)))
    return f"| {classes} | {steps} | {baseline:.1f} s | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=50)
    epochs, compute = parser.parse_args().epochs, best_compute()
    model = random_model("clip").to(compute.device)
    print(f"{compute.device}, {compute.precision}\n| Classes | Steps | Plain loop | pretune | With graphs |")
    for classes in (5, 50):
        print(row(model, classes, epochs), flush=True)


if __name__ == "__main__":
    main()
