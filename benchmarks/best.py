"""Run `best` and its rivals as real searches on each development set, and print their table.

python benchmarks/best.py SETS TABLE LOG [--only SET...]

TABLE is from `candidates.py`, whose cache of features this should share. Each set gets the portfolio that is built
without it, and the preset that is best on the others. The same command goes on with an unfinished LOG.
"""

import argparse
import json
import tempfile
import time
from dataclasses import astuple
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from portfolio import Table, interval, scores

from pretune.config.request import load_definition
from pretune.observer import Observer
from pretune.process import keep_freed_memory
from pretune.search import driver, preparation
from pretune.training.workers import InProcessExecutor

EARLIER = Path(__file__).parents[1] / "tests/stored/spaces-v2/best.yaml"
_SEEDS = (1, 2, 3)


def searched(space: str | Path, overrides: dict[str, Any], tracking_uri: str) -> dict[str, Any]:
    definition = load_definition(space, overrides | {"device": "cpu", "image_precision": "int8", "concurrency": 1})
    with tempfile.TemporaryDirectory() as out:
        start = time.monotonic()
        result = driver.search(definition, Path(out), tracking_uri, Observer(), executor=InProcessExecutor(gpu=False))
    assert result.winner
    return {
        "scores": astuple(result.winner.test),
        "seconds": round(time.monotonic() - start, 1),
        "trials": len(result.trials),
    }


def measured(data: Path, seed: int, portfolio: list[dict[str, Any]], tracking_uri: str) -> dict[str, Any]:
    """Random search has the space of `best`, with its heads and its centring, and keeps its best trial."""
    given = {"data": str(data), "seed": seed}
    earlier = searched(EARLIER, given | {"average_seeds": False}, tracking_uri)
    best = searched("best", given | {"portfolio": portfolio}, tracking_uri)
    at_random = {"portfolio": None, "members": 1, "sampler": "random", "time": best["seconds"]}
    return {"0.1.0's best": earlier, "Random search": searched("best", given | at_random, tracking_uri), "best": best}


def show(table: Table, log: list[dict[str, Any]]) -> None:
    sets = sorted({line["set"] for line in log})

    def of_table(name: str, preset: str) -> np.ndarray:
        return np.asarray(table.mean([name], lambda draw: scores(draw, frozenset([preset]))))

    def of_log(name: str, row: str, key: str) -> np.ndarray:
        return np.asarray(np.mean([line["rows"][row][key] for line in log if line["set"] == name], axis=0))

    rows = {"Zero-shot": [of_table(name, "zeroshot") for name in sets], "PRE": [of_table(name, "pre") for name in sets]}
    rows["The best preset"] = [of_table(name, table.best_preset(without=name)) for name in sets]
    rows |= {row: [of_log(name, row, "scores") for name in sets] for row in log[0]["rows"]}
    print(f"{len(log)} draws of {len(sets)} sets. The best presets:", *(table.best_preset(name) for name in sets))
    for row, found in rows.items():
        leads = np.array(rows["best"]) - np.array(found)
        means = " | ".join(f"{each:.1f}" for each in np.mean(found, axis=0))
        print(f"| {row} | {means} | {interval([*leads[:, 2]])} | {interval([*leads[:, 3]])} |")
    for row in log[0]["rows"]:
        print(row, {key: np.mean([of_log(name, row, key) for name in sets]).round(1) for key in ("seconds", "trials")})
    for at, name in enumerate(sets):
        print(name, *(f"{found[at][2]:.1f}" for found in rows.values()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", type=Path)
    parser.add_argument("table", type=Path)
    parser.add_argument("log", type=Path)
    parser.add_argument("--only", nargs="*")
    arguments = parser.parse_args()
    keep_freed_memory()
    torch.set_num_threads(1)
    for name in ("load_backbone", "load_encoder"):  # so that the searches' time goes to their trials
        setattr(preparation, name, cache(getattr(preparation, name)))
    table = Table(arguments.table)

    def read() -> list[dict[str, Any]]:
        return [*map(json.loads, arguments.log.read_text().splitlines())] if arguments.log.exists() else []

    with tempfile.TemporaryDirectory() as folder:
        for name in table.draws if arguments.only is None else arguments.only:
            for seed in sorted({*_SEEDS} - {line["seed"] for line in read() if line["set"] == name}):
                portfolio = [table.candidates[each] for each in table.portfolio(without=name)]
                rows = measured(arguments.sets / name, seed, portfolio, f"sqlite:///{folder}/mlflow.db")
                with arguments.log.open("a") as file:
                    print(json.dumps({"set": name, "seed": seed, "rows": rows}), file=file)
    show(table, read())


if __name__ == "__main__":
    main()
