"""Replay the full runs of `selection.py` through ASHA, as many small searches, to see what pruning saves and loses.

python benchmarks/pruning.py LOG
"""

import argparse
import random
from pathlib import Path
from statistics import fmean
from typing import Any

from selection import read_log

from pretune.config.settings import Settings
from pretune.runs.records import Record
from pretune.runs.rungs import rung_epochs
from pretune.search.pruning import Asha

# At 25 epochs, their rungs all lie on epochs that `selection.py` validates at.
SCHEDULES = ((0.2, 2), (0.33, 3), (0.33, 2), (0.33, 1.5), (0.5, 2), (0.66, 2))
SEARCHES, TRIALS = 1000, 12


def replay(runs: list[dict[str, Any]], settings: Settings) -> tuple[int, dict[str, Any]]:
    """Return the epochs that a search of these runs would train, and the run that it would choose."""
    asha, epochs, complete = Asha(settings, []), 0, []
    for number, run in enumerate(runs):
        rungs = rung_epochs(Record("trial", number, run["params"], 0), settings)
        objectives = {rungs.index(epoch): run["curve"][str(epoch)] for epoch in rungs}
        stop = next((rungs[rung] for rung, each in objectives.items() if not asha.passes(number, rung, each)), None)
        epochs += stop or run["params"]["epochs"]
        complete += [] if stop else [run]
    return epochs, max(complete, key=lambda run: run["curve"][str(run["params"]["epochs"])])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path)
    runs, generator = read_log(parser.parse_args().log), random.Random(0)
    searches = [generator.sample(runs, TRIALS) for _ in range(SEARCHES)]
    every_epoch, unpruned = zip(*(replay(each, Settings(asha=False)) for each in searches), strict=True)
    print(f"{SEARCHES} searches of {TRIALS} among {len(runs)} runs")
    print("| first_rung, reduction | Epochs saved | Same choice | Validation H lost | Test H lost |")
    for first_rung, reduction in SCHEDULES:
        settings = Settings(first_rung=first_rung, reduction=reduction)
        epochs, chosen = zip(*(replay(each, settings) for each in searches), strict=True)
        pairs = [*zip(unpruned, chosen, strict=True)]
        saved, same = 1 - sum(epochs) / sum(every_epoch), fmean(best is run for best, run in pairs)
        val, test = (fmean(best[split]["h"] - run[split]["h"] for best, run in pairs) for split in ("val", "test"))
        print(f"| {first_rung}, {reduction} | {saved:.0%} | {same:.0%} | {val:.2f} | {test:.2f} |")


if __name__ == "__main__":
    main()
