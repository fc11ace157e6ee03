"""Time feature extraction, from files to the cache, beside the bare image tower on ready tensors.

python benchmarks/extraction.py DATA
"""

import argparse
import os
import resource
import tempfile
from functools import partial
from pathlib import Path

import torch
from workload import median_seconds, saved_model

from pretune.allocator import keep_freed_memory
from pretune.backbone.compute import best_compute
from pretune.backbone.linear import FrozenProducts
from pretune.backbone.loading import load_backbone
from pretune.config.spec import load_spec
from pretune.features.needs import Needs
from pretune.features.reader import BATCH, Reader
from pretune.features.views import View
from pretune.runs.observer import Observer
from pretune.search.selecting import check_data

_COUNTS = (64, 640)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    spec = load_spec(None, {"data": parser.parse_args().data})
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        os.environ["PRETUNE_CACHE"] = folder
        shots = check_data(spec, Observer()).accepted(Observer().note).shots
        backbone, compute = load_backbone(saved_model(Path(folder, "model"))), best_compute()
        tower, size = backbone.image.module.to(compute.device), BATCH[compute.device]
        batch = partial(tower, torch.randn(size, 3, 224, 224, device=compute.device))
        with torch.autocast(compute.device, compute.dtype, enabled=compute.dtype != torch.float32):
            stock = size / median_seconds(batch, 7)
            with FrozenProducts():
                bare = size / median_seconds(batch, 11)
        print(f"The bare tower: {stock:.1f} images a second as open_clip has it, {bare:.1f} on pretune's products")
        reader = Reader(backbone, compute, "backbone", 1, as_published=False)
        for count in _COUNTS:
            views = [View(shots[at % len(shots)], "reference", count + at) for at in range(count)]
            rate = count / median_seconds(partial(reader.read, [views], Needs(features=True), lambda *_: None), 1)
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
            print(
                f"{count} images: {rate:.1f} a second, {rate / stock:.0%} and {rate / bare:.0%} of those, {peak:.2f} GB"
            )


if __name__ == "__main__":
    main()
