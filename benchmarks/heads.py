"""Time the classifier's five untrained trials on many images or classes, with made-up features.

python benchmarks/heads.py 20000x10 10000x1000 [--widths 512 384]

Each size is a number of images and a number of classes. A fifth of the images are the test images.
"""

import argparse
import time

import numpy as np
import open_clip
import torch
from torch.nn import functional

from pretune.backbone.from_open_clip import wrap_open_clip
from pretune.backbone.names import BackboneIdentity
from pretune.config.request import load_definition
from pretune.data.classes import Classes
from pretune.features.images import Images
from pretune.process import keep_freed_memory
from pretune.results import Cost, Provenance
from pretune.training.group import TrainerGroup
from pretune.training.task import Split, Task

_UNTRAINED = 5


def task_of(count: int, classes: int, widths: list[int]) -> Task:
    """Each class is a cloud around a point of its own, and the clouds overlap."""
    labels, pool = np.arange(count) % classes, count * 4 // 5
    own, *others = (
        functional.normalize(torch.randn(classes, width)[labels] + width**0.25 * torch.randn(count, width)).numpy()
        for width in widths
    )
    further = {str(place): features for place, features in enumerate(others)}
    every, names = Split([Images(own, further=further)], labels), [f"class {label}" for label in range(classes)]
    shots, test = every.take([*range(pool)]), every.take([*range(pool, count)])
    identity = BackboneIdentity("random", "")
    return Task(
        Classes(names, [*range(classes)], names, classes),
        shots,
        shots,
        test,
        identity,
        "pad",
        1,
        Provenance(select_on="cross_validation"),
        encoders=dict.fromkeys(further, identity),
        further_costs=dict.fromkeys(further, Cost()),
        spare=test,
        marks=np.arange(2 * count).reshape(count, 2),
        groups=np.arange(count),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="+")
    parser.add_argument("--widths", type=int, nargs="+", default=[512, 384])
    arguments = parser.parse_args()
    keep_freed_memory()
    torch.manual_seed(0)
    vision, text = {"layers": 1, "width": 64, "image_size": 16}, {"layers": 1, "width": 32, "heads": 2}
    model = open_clip.create_model("ViT-B-16", embed_dim=arguments.widths[0], vision_cfg=vision, text_cfg=text)
    tower = wrap_open_clip(model, open_clip.get_tokenizer("ViT-B-16")).text
    definition = load_definition("classifier", {})
    for size in arguments.sizes:
        count, classes = map(int, size.split("x"))
        task, seconds = task_of(count, classes, arguments.widths), []
        for given in (definition.settings.enqueue or [])[:_UNTRAINED]:
            start = time.perf_counter()
            params = definition.registry.configure(definition.space.fixed | given)
            group = TrainerGroup(params, {"": task}, tower, 1, fold_seed=1)
            group.advance()
            [result] = group.results().values()
            seconds.append(time.perf_counter() - start)
            print(f"  {given['head']}: {seconds[-1]:.1f} s, balanced accuracy {result.validated}", flush=True)
        print(f"{count:,} images of {classes:,} classes: {sum(seconds):.0f} s")


if __name__ == "__main__":
    main()
