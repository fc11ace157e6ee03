"""Time feature extraction, from files to the cache, beside open_clip's tower and ONNX Runtime on ready tensors.

python benchmarks/extraction.py DATA
"""

import argparse
import os
import tempfile
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from workload import median_seconds, saved_model

from pretune.backbone.compute import CPU
from pretune.backbone.loading import load_backbone
from pretune.config.request import load_definition
from pretune.features.needs import Needs
from pretune.features.reader import BATCH, Reader, View
from pretune.observer import Observer
from pretune.process import keep_freed_memory
from pretune.search.selecting import check_data

_ROUNDS, _BATCHES = 7, 3


def onnx_session(tower: torch.nn.Module, pixels: torch.Tensor, file: Path) -> Any:
    """Return it with all its optimisations, for one size of batch. Its threads must not spin beside torch's."""
    program = torch.onnx.export(tower, (pixels,), input_names=["pixels"], verbose=False)
    assert program
    program.save(file)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(str(file), options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    definition = load_definition(None, {"data": parser.parse_args().data})
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        os.environ["PRETUNE_CACHE"] = folder
        shots = check_data(definition, Observer()).accepted(Observer().note).shots
        backbone, size = load_backbone(saved_model(Path(folder, "model"))), BATCH["cpu"]
        tower, pixels = backbone.image.module, torch.randn(size, 3, 224, 224)
        session, numbers = onnx_session(tower, pixels, Path(folder, "tower.onnx")), count()
        reader = Reader(backbone.encoder, CPU, "backbone", 1, as_published=False)

        def extract() -> None:
            views = [View(shots[at % len(shots)], "reference", next(numbers)) for at in range(size * _BATCHES)]
            reader.read([views], Needs(features=True), lambda *_: None)

        sides: dict[str, Callable[[], object]] = {
            "pretune, from files": extract,
            "open_clip": lambda: [tower(pixels) for _ in range(_BATCHES)],
            "ONNX Runtime": lambda: [session.run(None, {"pixels": pixels.numpy()}) for _ in range(_BATCHES)],
        }
        # In turns, since a machine's speed drifts. The first round warms them up.
        times = [[median_seconds(side, 1) for side in sides.values()] for _ in range(_ROUNDS)]
        rates = size * _BATCHES / np.median(times[1:], axis=0)
        for name, rate in zip(sides, rates, strict=True):
            print(f"{name}: {rate:.2f} images a second. pretune is {rates[0] / rate:.2f} times as fast")


if __name__ == "__main__":
    main()
