"""How far the classifier's confidence, its `unknown` and its suspect labels can be trusted.

python benchmarks/classifier.py DATA... [--set trials=5]

Each data set's test split is kept from the search, which gets its other images: 8 a class, or all.
"""

import argparse
import csv
import random
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np

import pretune
from pretune.data.dataset import Dataset, Example
from pretune.data.draw import by_label
from pretune.data.sources import load_dataset
from pretune.decision.quality import calibration_error
from pretune.decision.search import Search

_FEW, _SWAPPED, _SUSPECTED = 8, 0.10, 0.15


class Bench:
    """Runs the recipe on some of a data set's images."""

    def __init__(self, sources: list[str], overrides: dict[str, str], scratch: Path) -> None:
        self.datasets = {Path(source).name: load_dataset(source) for source in sources}
        self._overrides, self._scratch = overrides, scratch

    def report(self, size: int | None) -> None:
        confidence, is_right, alarms, strangers = list[float](), list[bool](), [], list[float]()
        for name, dataset in self.datasets.items():
            by_class = by_label([*dataset.train, *dataset.val]).values()
            examples = [each for own in by_class for each in random.Random(0).sample(own, size or len(own))]
            prompt = pretune.load_prompt(self._search(dataset, examples).folder.path)
            answers = {
                other: prompt.predict(each.location for each in data.test) for other, data in self.datasets.items()
            }
            confidence += (each.confidence for each in answers[name])
            pairs = zip(answers[name], dataset.test, strict=True)
            is_right += (answer.label == dataset.classes[each.label] for answer, each in pairs)
            unknown = {other: fmean(bool(each.unknown) for each in own) for other, own in answers.items()}
            alarms.append(unknown.pop(name))
            strangers += unknown.values()
        error = calibration_error(np.array(confidence, np.float32), np.array(is_right))
        print(f"{size or 'All'} a class: expected calibration error {error:.3f}, false alarms {fmean(alarms):.1%}")
        if strangers:
            print(f"Strangers that are unknown: {fmean(strangers):.1%}, and in the worst pair {min(strangers):.1%}")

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+")
    parser.add_argument("--set", action="append", default=[])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(arguments.data, dict(each.split("=", 1) for each in arguments.set), Path(scratch))
        bench.report(None)
        bench.report(_FEW)
        for name in bench.datasets:
            print(f"Swapped labels found in {name}: {bench.swaps_found(name):.1%}", flush=True)


if __name__ == "__main__":
    main()
