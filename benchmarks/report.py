"""Time `pretune report`'s page on made-up searches of growing size, without a backbone or MLflow."""

import math
import random
import tempfile
import time
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from pretune.config.request import load_definition
from pretune.config.space import Choice, Dimension
from pretune.data.listing import Listing
from pretune.data.sources import DIGITS, load_dataset
from pretune.decision.budget import rung_epochs
from pretune.decision.search import Search
from pretune.kinds import Value
from pretune.observer import Observer
from pretune.parts.core.registry import BUILT_IN
from pretune.report.page.writing import write_report
from pretune.results import EpochScore, FullResult, Predictions, Provenance, Score, harmonic_mean
from pretune.store.folder import SearchFolder
from pretune.store.manifest import Manifest
from pretune.store.run import Run

EPOCHS = 50


def make_search(path: Path, trials: int) -> None:
    """The encoder space on digits, where only `lr` and `residual` matter. The runs have no prompts."""
    definition, folder, chance = (
        load_definition("pre", {"data": DIGITS, "epochs": EPOCHS}),
        SearchFolder(path),
        random.Random(0),
    )
    digits = load_dataset(DIGITS)
    listing = Listing(digits.classes, 5, [each.name for each in digits.test], [each.label for each in digits.test])
    known: dict[str, Any] = {"fingerprints": {DIGITS: {"16/1": ""}}, "backbones": {definition.settings.backbone: ""}}
    manifest = Manifest.of(definition, planned=trials, datasets=[DIGITS], provenance=Provenance(), **known)
    folder.save_manifest(manifest, {DIGITS: listing})

    def pick(_: str, dimension: Dimension) -> Value:
        if isinstance(dimension, Choice):
            return chance.choice(dimension.values)
        return math.exp(chance.uniform(math.log(dimension.low), math.log(dimension.high)))

    def save(run: Run, gain: float) -> None:
        last = EPOCHS if run.role == "trial" else 0
        cuts = (epoch for epoch in rung_epochs(run, definition.settings) if gain < chance.gauss(10 + epoch / 5, 2))
        for epoch in range(min(last, 1), next(cuts, last) + 1):
            base, new = (
                round(50 + gain * share * epoch / (epoch + 6) + chance.gauss(0, 1.5), 2) for share in (1.4, 0.6)
            )
            score = Score(base, new, h := round(harmonic_mean(base, new), 2))
            run.curve.append(EpochScore(epoch, 1 / (epoch + 1), score, h))
        given = [each if chance.random() < h / 100 else each // 5 * 5 + (each + 1) % 5 for each in listing.labels]
        results = {DIGITS: FullResult(score, score, h, 1, 1, None, Provenance(), tested=Predictions(np.array(given)))}
        run.end("pruned" if run.epochs < last else "complete", results)
        run.started, run.ended = 60.0 * run.number, 60.0 * run.number + run.epochs
        folder.save(run, results)

    save(Run("baseline", 0, BUILT_IN.configure({"method": "zeroshot", "template": digits.template}), 1), 0)
    for number in range(trials):
        params = definition.space.sample(pick)
        gain = 18 + 5 * params["residual"] - 8 * math.log10(params["lr"] / 0.02) ** 2 + chance.gauss(0, 2)
        save(Run("trial", number, params, number, "random"), gain)


def main() -> None:
    import_module("pretune.inference.classifier")  # or the first size would pay for importing torch
    for trials in (24, 200, 2000):
        with tempfile.TemporaryDirectory() as name:
            make_search(Path(name), trials)
            start, work = time.perf_counter(), time.process_time()
            page, *tables = write_report(Search.open(Path(name)), None, Observer())
            seconds, cpu = time.perf_counter() - start, time.process_time() - work
            sizes = [sum(file.stat().st_size for file in files) / 1000 for files in ([page], tables)]
            print(f"{trials:>5,} trials {seconds:5.1f} s, {cpu:5.1f} s of CPU, page and tables in kB: {sizes}")


if __name__ == "__main__":
    main()
