"""The classifier beside what one would try instead, on the development sets, with 2, 8 and all images a class.

python benchmarks/rivals.py SETS LOG [--draws 3] [--sides pretune ...]

SETS is what development_sets.py wrote. Each result goes into LOG at once, and is not computed again.

pretune's time is that of its first draw, from the files to the end of its five untrained trials, with an empty cache.
The fine-tuned network trains for five times as long on as many cores. Neither is charged for imports or for loading.
"""

import argparse
import csv
import json
import math
import os
import random
import tempfile
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from statistics import fmean, stdev
from typing import Any
from unittest.mock import patch

import numpy as np
import timm
import torch
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import balanced_accuracy_score
from torch.nn import functional
from torchvision.transforms import v2

import pretune
from pretune.backbone.compute import CPU, bfloat16_is_fast
from pretune.backbone.encoders import load_encoder
from pretune.backbone.loading import load_backbone
from pretune.config.request import load_definition
from pretune.data.dataset import PLAIN_TEMPLATE, Example
from pretune.data.decoding import decode
from pretune.data.draw import by_label
from pretune.data.inspection import inspect
from pretune.data.sources import load_dataset
from pretune.features.needs import Needs
from pretune.features.reader import Reader, View
from pretune.features.texts import template_features
from pretune.observer import Observer
from pretune.process import keep_freed_memory
from pretune.search.driver import search

SETTINGS = load_definition("classifier", {}).settings
backbone, encoder = cache(load_backbone), cache(load_encoder)

_SIZES = (2, 8, None)
_LONGER, _BATCH, _RATE = 5, 16, 1e-3
_CLIP_ALONE: dict[str, object] = {
    "encoders": None,
    "precision": "float32",
    "kernel_prior": 0,
    "kernel_shrinkage": 5,
    "kernel_ridge": [0.03, 0.25],
    "head_reads": "all",
    "enqueue": [
        {"method": "frozen", "head": "kernel", "kernel_sharpness": 1, "kernel_ridge": 0.25},
        {"method": "frozen", "head": "kernel", "kernel_sharpness": 1, "kernel_ridge": 0.03},
        {"method": "frozen", "head": "kernel", "kernel_sharpness": 0.25, "kernel_ridge": 0.03},
        {"method": "frozen", "head": "gda"},
        {"method": "frozen", "head": "linear"},
    ],
}
"""The recipe of 0.1.0."""


@dataclass(frozen=True)
class Case:
    """One draw from one set. No side gets its test images before it has been fitted."""

    classes: list[str]
    train: list[Example]
    test: list[Example]
    is_first: bool
    core_seconds: float = 0.0
    """That pretune took."""


Answers = tuple[list[int], float]
"""The test images' classes, and the seconds that the fit took on all the cores together."""


class _ReadyError(Exception):
    """The untrained trials have ended."""


class _Stopper(Observer):
    def stage(self, text: str) -> None:
        if text == "Opening MLflow":
            raise _ReadyError


def searched(overrides: dict[str, object], case: Case) -> Answers:
    models: dict[str, Any] = {"load_backbone": backbone, "load_encoder": encoder}
    backbone(SETTINGS.backbone), [*map(encoder, SETTINGS.encoders or [])]
    with tempfile.TemporaryDirectory() as scratch:
        table, out = Path(scratch, "labels.csv"), Path(scratch, "out")
        with table.open("w", newline="") as file:
            rows = ([each.location, case.classes[each.label]] for each in case.train)
            csv.writer(file).writerows([["path", "label"], *rows])
        definition = load_definition("classifier", overrides | {"data": str(table)})
        cold = {"PRETUNE_CACHE": f"{scratch}/cache"} if case.is_first and not overrides else {}
        start = time.perf_counter()
        with (
            patch.dict(os.environ, cold),
            patch.multiple("pretune.search.preparation", **models),
            suppress(_ReadyError),
        ):
            search(definition, out, None, _Stopper())
        seconds = (time.perf_counter() - start) * torch.get_num_threads()
        prompt = pretune.load_prompt(out)
        return [case.classes.index(each.label) for each in prompt.predict(each.location for each in case.test)], seconds


def features_of(examples: list[Example], precision: str | None = None) -> list[Any]:
    """Return CLIP's and DINOv2's."""
    further, compute = (
        {name: encoder(name) for name in SETTINGS.encoders or []},
        replace(CPU, image_precision=precision),
    )
    reader = Reader(backbone(SETTINGS.backbone).encoder, compute, SETTINGS.resize, 1, False, further=further)
    views = [*map(View, inspect(examples, lambda *_: None))]
    [images] = reader.read([views], Needs(features=True, further=True), lambda *_: None)
    return [images.features, *images.further.values()]


def regression(place: int, case: Case) -> Answers:
    """The likelihood chooses its penalty. With few images, accuracy would tie, and give the strongest."""
    labels = [each.label for each in case.train]
    folds = min(5, *np.bincount(labels))
    with warnings.catch_warnings(action="ignore"):
        rival = LogisticRegressionCV(cv=folds, class_weight="balanced", scoring="neg_log_loss", max_iter=1000)
        rival.fit(features_of(case.train)[place], labels)
    return rival.predict(features_of(case.test)[place]).tolist(), 0


def zero_shot(case: Case) -> Answers:
    text = template_features((PLAIN_TEMPLATE,), case.classes, backbone(SETTINGS.backbone).text).numpy()
    return (features_of(case.test)[0] @ text.T).argmax(axis=1).tolist(), 0


def fine_tuned(case: Case) -> Answers:
    """All of a ResNet-18, with AdamW, random crops, and a rate that rises and falls over the time that it has."""
    torch.manual_seed(0)
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=len(case.classes))
    model, config = model.to(memory_format=torch.channels_last), model.pretrained_cfg
    preprocess = replace(
        backbone(SETTINGS.backbone).image.preprocess, fit="pad", mean=config["mean"], std=config["std"]
    )
    train, test = (
        torch.from_numpy(np.stack([preprocess(decode(each.read())) for each in split]))
        for split in (case.train, case.test)
    )
    labels, crop = torch.tensor([each.label for each in case.train]), v2.RandomResizedCrop(224, scale=(0.5, 1))
    optimizer, start = torch.optim.AdamW(model.parameters(), weight_decay=0.05, fused=True), time.process_time()
    while (spent := (time.process_time() - start) / (_LONGER * case.core_seconds)) < 1:
        optimizer.param_groups[0]["lr"] = _RATE * min(10 * spent, (1 + math.cos(math.pi * spent)) / 2)
        rows = torch.randperm(len(train))[:_BATCH]
        pixels = preprocess.normalise(torch.stack([*map(crop, train[rows])]))
        with torch.autocast("cpu", enabled=bfloat16_is_fast()):
            logits = model(pixels.contiguous(memory_format=torch.channels_last))
        optimizer.zero_grad()
        functional.cross_entropy(logits.float(), labels[rows], label_smoothing=0.1).backward()
        optimizer.step()
    seconds = time.process_time() - start
    with torch.no_grad():
        logits = torch.cat([model.eval()(preprocess.normalise(pixels)) for pixels in test.split(_BATCH)])
    return logits.argmax(dim=1).tolist(), seconds


SIDES: dict[str, Callable[[Case], Answers]] = {
    "pretune": partial(searched, {}),
    "0.1.0": partial(searched, _CLIP_ALONE),
    "CLIP": partial(regression, 0),
    "DINOv2": partial(regression, 1),
    "ResNet": fine_tuned,
    "zero-shot": zero_shot,
}


def cases(folder: Path, size: int | None, draws: int) -> Iterator[Case]:
    dataset = load_dataset(str(folder))
    every = sorted([*dataset.train, *dataset.val], key=lambda each: each.name)
    for seed in range(draws if size else 1):
        generator = random.Random(seed)
        train = [each for own in by_label(every).values() for each in generator.sample(own, size or len(own))]
        yield Case(dataset.classes, train, dataset.test, is_first=not seed)


def show(results: list[dict[str, Any]]) -> None:
    """A difference is paired by draw. Its noise is half the 95% interval over the test images."""
    for size in _SIZES:
        print(f"\n| {size or 'All'} a class | {' | '.join(SIDES)} | Gain | Noise | Seconds |")
        by_set = defaultdict[str, dict[str, list[Any]]](lambda: defaultdict(list))
        for each in (each for each in results if each["size"] == size):
            by_set[each["set"]][each["side"]].append(each)
        rows = []
        for name, sides in by_set.items():
            scores = [fmean(each["score"] for each in sides[side]) for side in SIDES]
            ours, earlier = (np.mean([each["right"] for each in sides[side]], axis=0) for side in [*SIDES][:2])
            noise = 196 * stdev(ours - earlier) / math.sqrt(len(ours))
            rows.append([*scores, scores[0] - scores[1], noise, sides["pretune"][0]["seconds"] / (os.cpu_count() or 1)])
            print(f"| {name} | {' | '.join(f'{each:.1f}' for each in rows[-1])} |")
        print(f"| Mean | {' | '.join(f'{each:.2f}' for each in np.mean(rows, axis=0))} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", type=Path)
    parser.add_argument("log", type=Path)
    parser.add_argument("--draws", type=int, default=3)
    parser.add_argument("--sides", nargs="*", default=[*SIDES], choices=[*SIDES])
    arguments = parser.parse_args()
    keep_freed_memory()
    arguments.log.touch()
    results = [*map(json.loads, arguments.log.read_text().splitlines())]
    done = {(each["side"], each["size"], each["set"], each["draw"]): each for each in results}
    for side in arguments.sides:
        for size, folder in ((size, folder) for size in _SIZES for folder in sorted(arguments.sets.iterdir())):
            for draw, case in enumerate(cases(folder, size, 1 if side == "ResNet" else arguments.draws)):
                if (key := (side, size, folder.name, draw)) in done:
                    continue
                budget = done["pretune", size, folder.name, 0]["seconds"] if side == "ResNet" else 0
                answers, seconds = SIDES[side](replace(case, core_seconds=budget))
                labels = [each.label for each in case.test]
                done[key] = dict(zip(("side", "size", "set", "draw"), key, strict=True)) | {
                    "score": 100 * balanced_accuracy_score(labels, answers),
                    "right": np.equal(labels, answers).tolist(),
                    "seconds": seconds,
                }
                with arguments.log.open("a") as log:
                    print(json.dumps(done[key]), file=log)
    if {side for side, *_ in done} == {*SIDES}:
        show([*done.values()])


if __name__ == "__main__":
    main()
