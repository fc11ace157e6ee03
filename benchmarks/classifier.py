"""The classifier recipe beside scikit-learn's cross-validated logistic regression, on the same features.

python benchmarks/classifier.py DATA... [--draws 3] [--set trials=5]

Each data set's test split is kept from both sides, which get its other images: 8 a class, or all.
"""

import argparse
import csv
import random
import tempfile
import warnings
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import balanced_accuracy_score

import pretune
from pretune.backbone.compute import best_compute
from pretune.backbone.encoders import load_encoder
from pretune.config.request import load_definition
from pretune.data.dataset import Dataset, Example
from pretune.data.draw import by_label
from pretune.data.inspection import inspect
from pretune.data.sources import load_dataset
from pretune.decision.quality import calibration_error
from pretune.decision.search import Search
from pretune.features.needs import Needs
from pretune.features.reader import Reader, View

_FEW, _SWAPPED, _SUSPECTED = 8, 0.10, 0.15


@dataclass(frozen=True)
class Result:
    """One search and its rival, on one data set's test images."""

    ours: float
    rival: float
    noise: float
    """Half the 95% interval of their difference."""
    confidence: NDArray[np.float32]
    is_right: NDArray[np.bool_]
    false_alarms: float
    strangers: list[float]
    """The share of each other data set's test images that are unknown."""
    winner: str


class Bench:
    """Runs both sides on some of a data set's images."""

    def __init__(self, sources: list[str], overrides: dict[str, str], scratch: Path) -> None:
        self.datasets = {Path(source).name: load_dataset(source) for source in sources}
        self._overrides, self._scratch = overrides, scratch
        settings = load_definition("classifier", overrides).settings
        compute = best_compute(settings.precisions)
        self._reader = Reader(load_encoder(settings.backbone), compute, settings.resize, 1, as_published=False)

    def compare(self, name: str, dataset: Dataset, examples: list[Example]) -> Result:
        search, tested = self._search(dataset, examples), self.datasets | {name: dataset}
        prompt, labels = pretune.load_prompt(search.folder.path), np.array([each.label for each in dataset.test])
        answers = {other: prompt.predict(each.location for each in data.test) for other, data in tested.items()}
        own = answers.pop(name)
        ours = np.array([dataset.classes.index(each.label) for each in own])

        with warnings.catch_warnings(action="ignore"):
            rival = LogisticRegressionCV(class_weight="balanced", scoring="balanced_accuracy", max_iter=1000)
            rival.fit(self._features(examples), [each.label for each in examples])
        theirs = rival.predict(self._features(dataset.test))
        differences = 100 * ((ours == labels).astype(float) - (theirs == labels))
        variance = sum(differences[labels == label].var(ddof=1) / (labels == label).sum() for label in set(labels))
        assert search.winner
        return Result(
            100 * balanced_accuracy_score(labels, ours),
            100 * balanced_accuracy_score(labels, theirs),
            1.96 * variance**0.5 / len(set(labels)),
            np.array([each.confidence for each in own], np.float32),
            ours == labels,
            fmean(bool(each.unknown) for each in own),
            [fmean(bool(each.unknown) for each in strangers) for strangers in answers.values()],
            f"{search.winner.number} ({search.winner.params['method']}, {search.winner.params.get('head')})",
        )

    def swaps_found(self, name: str) -> float:
        """Give some images another class's label, and return the share of those among the most suspected."""
        dataset, generator = self.datasets[name], random.Random(0)
        examples, count = [*dataset.train, *dataset.val, *dataset.test], len(dataset.classes)
        swapped = generator.sample(range(len(examples)), round(_SWAPPED * len(examples)))
        for at in swapped:
            examples[at] = replace(examples[at], label=(examples[at].label + generator.randrange(1, count)) % count)
        [answers] = self._search(dataset, examples).reviews.values()
        suspected = {answers.images[at] for at in answers.suspects[: round(_SUSPECTED * len(examples))]}
        return fmean(examples[at].location in suspected for at in swapped)

    def _search(self, dataset: Dataset, examples: list[Example]) -> Search:
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        with (folder / "data.csv").open("w", newline="") as file:
            rows = ([each.location, dataset.classes[each.label]] for each in examples)
            csv.writer(file).writerows([["path", "label"], *rows])
        overrides = self._overrides | {"data": str(folder / "data.csv")}
        pretune.run_search(
            "classifier", overrides=overrides, out=folder / "out", tracking_uri=f"sqlite:///{self._scratch}/mlflow.db"
        )
        return Search.open(folder / "out")

    def _features(self, examples: list[Example]) -> Any:
        views = [*map(View, inspect(examples, lambda *_: None))]
        return self._reader.read([views], Needs(features=True), lambda *_: None)[0].features


def drawn(dataset: Dataset, size: int | None, seed: int) -> list[Example]:
    examples, generator = [*dataset.train, *dataset.val], random.Random(seed)
    return [each for own in by_label(examples).values() for each in generator.sample(own, size)] if size else examples


def recut(dataset: Dataset, seed: int) -> Dataset:
    """Return it with as many test images of each class, taken from all its images."""
    generator, sizes = random.Random(seed), Counter(each.label for each in dataset.test)
    every = [*dataset.train, *dataset.val, *dataset.test]
    test = [each for label, own in by_label(every).items() for each in generator.sample(own, sizes[label])]
    return replace(dataset, train=[each for each in every if each not in test], val=[], test=test)


def report_size(bench: Bench, size: int | None, draws: int, *, recuts: bool = False) -> None:
    title = f"{size or 'All'} a class{', cut anew' * recuts}"
    print(f"\n| {title} | pretune | scikit-learn | Difference | Noise of one draw | Winners |")
    results = defaultdict[str, list[Result]](list)
    for name, dataset in bench.datasets.items():
        cuts = [recut(dataset, seed) if recuts else dataset for seed in range(draws)]
        own = results[name] = [bench.compare(name, cut, drawn(cut, size, seed)) for seed, cut in enumerate(cuts)]
        ours, rival, noise = (fmean(getattr(each, figure) for each in own) for figure in ("ours", "rival", "noise"))
        winners = ", ".join(each.winner for each in own)
        print(f"| {name} | {ours:.1f} | {rival:.1f} | {ours - rival:+.1f} | {noise:.1f} | {winners} |", flush=True)

    by_draw = [*zip(*results.values(), strict=True)]
    gains = [fmean(each.ours - each.rival for each in draw) for draw in by_draw]
    pooled = [
        [np.concatenate([getattr(each, key) for each in draw]) for key in ("confidence", "is_right")]
        for draw in by_draw
    ]
    every = [each for draw in by_draw for each in draw]
    print(
        f"Mean difference: {fmean(gains):+.2f}"
        + (f", with an sd of {stdev(gains):.2f} over draws" if gains[1:] else "")
    )
    print(f"Expected calibration error: {fmean(calibration_error(*each) for each in pooled):.3f}")
    alarms = {name: round(100 * fmean(each.false_alarms for each in own), 1) for name, own in results.items()}
    print(f"False alarms: {fmean(alarms.values()):.1f}% {alarms}")
    if strangers := [share for each in every for share in each.strangers]:
        print(f"Strangers that are unknown: {fmean(strangers):.1%}, and in the worst pair {min(strangers):.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+")
    parser.add_argument("--draws", type=int, default=3)
    parser.add_argument("--recuts", type=int, help="Only compare on all the images, with so many other test splits.")
    parser.add_argument("--set", action="append", default=[])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(arguments.data, dict(each.split("=", 1) for each in arguments.set), Path(scratch))
        if arguments.recuts:
            report_size(bench, None, arguments.recuts, recuts=True)
            return
        report_size(bench, None, 1)
        report_size(bench, _FEW, arguments.draws)
        for name in bench.datasets:
            print(f"Swapped labels found in {name}: {bench.swaps_found(name):.1%}", flush=True)


if __name__ == "__main__":
    main()
