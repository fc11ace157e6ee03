"""Replay searches through the real sampler and pruning rule, on tables from `run_table.py`, beside random search.

python benchmarks/replay.py benchmarks/replay/*.jsonl [--searches 200] [--plot FILE]

Both start with the four methods' presets. Random search then trains each of its trials in full.
"""

import argparse
import math
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import numpy as np
from run_table import RATES, SPACE, read_table

from pretune.config.definition import Definition
from pretune.config.request import load_definition
from pretune.config.settings import Settings
from pretune.decision.budget import rung_epochs
from pretune.parts.core.parameter import Params
from pretune.results import EpochScore, Provenance, Result, Score
from pretune.search.sampling import Sampling
from pretune.store.run import Run, State

# The published values, but for the longer of the table's two schedules.
PRESET = {"epochs": 30, "context_length": 4, "lr": 0.002}
SIZES = (12, 48)
_AT_ONCE = 4  # as on one CPU worker

Row = dict[str, Any]


class Table:
    """Stands in for training. A rate is rounded to the nearest one that was run."""

    def __init__(self, file: Path, definition: Definition) -> None:
        self._names = [*definition.space.searched]
        self._rows = {self._key(row["params"]): row for row in read_table(file)}

    def row(self, params: Params) -> Row:
        rate = min(RATES, key=lambda rate: abs(math.log(rate / params["lr"])))
        return self._rows[self._key(params | {"lr": rate})]

    def _key(self, params: Params) -> tuple[Any, ...]:
        return tuple(map(params.get, self._names))


@dataclass
class Course:
    """How one search went. Its time is that of the trials' training, without the presets'."""

    times: list[float]
    leaders: list[Row]
    """The best complete run as of each time."""
    seconds: float = 0.0

    def score_at(self, times: Any) -> Any:
        scores = np.array([row["curve"][-1] for row in self.leaders])
        return scores[np.searchsorted(self.times, times, side="right") - 1]


def ended(run: Run, state: State) -> Run:
    objective = run.curve[-1].objective if state != "failed" else None
    result = None if objective is None else Result(Score(), Score(), objective, 0, 0, None, Provenance())
    return replace(run, state=state, results={"data": result} if result else {})


def presets(definition: Definition, table: Table) -> list[Run]:
    runs = []
    for number, params in enumerate(each | PRESET for each in definition.space.baselines()):
        curve = [EpochScore(epoch, None, None, each) for epoch, each in enumerate(table.row(params)["curve"], 1)]
        runs.append(ended(Run("baseline", number, params, 0, curve=curve), "complete"))
    return runs


def replay(definition: Definition, settings: Settings, table: Table) -> Course:
    baselines = presets(definition, table)
    sampling, running, started = Sampling(definition.space, settings, baselines), list[Run](), 0
    course = Course([0.0], [max((table.row(each.params) for each in baselines), key=lambda row: row["curve"][-1])])
    while sampling.remaining or running:
        while len(running) < min(_AT_ONCE, settings.trials_at_once()) and (proposal := sampling.propose(started)):
            running.append(Run("trial", started, proposal[0], 0, proposal[1]))
            sampling.hear(running[-1])
            started += 1
        for trial in [*running]:
            row = table.row(trial.params)
            course.seconds += row["seconds"] / max(1, len(row["curve"]))
            if state := _train_an_epoch(trial, row, sampling, settings):
                running.remove(trial)
                sampling.hear(ended(trial, state))
            if state == "complete" and row["curve"][-1] > course.leaders[-1]["curve"][-1]:
                course.times.append(course.seconds)
                course.leaders.append(row)
    return course


def _train_an_epoch(trial: Run, row: Row, sampling: Sampling, settings: Settings) -> State | None:
    if trial.epochs == len(row["curve"]):
        return "failed"
    objective, rungs = row["curve"][trial.epochs], rung_epochs(trial, settings)
    trial.curve.append(EpochScore(trial.epochs + 1, None, None, objective))
    if trial.epochs in rungs and not sampling.passes(trial, rungs.index(trial.epochs), objective):
        return "pruned"
    return "complete" if trial.epochs == trial.params["epochs"] else None


def searches(definition: Definition, table: Table, count: int, **settings: Any) -> list[Course]:
    return [replay(definition, replace(definition.settings, seed=seed, **settings), table) for seed in range(count)]


def mean_curve(courses: list[Course], times: Any) -> Any:
    return np.mean([course.score_at(times) for course in courses], axis=0)


def summary(ours: list[Course], random: list[Course]) -> str:
    """The share of its mean time after which our mean curve has reached random search's mean final score."""
    whole = fmean(course.seconds for course in random)
    finals = [fmean(course.leaders[-1]["curve"][-1] for course in each) for each in (ours, random)]
    shares = np.linspace(0, 2, 201)
    reached = shares[mean_curve(ours, shares * whole) >= finals[1]]
    tests = [[course.leaders[-1]["test"] for course in each] for each in (ours, random)]
    noise = 1.96 * math.hypot(*(stdev(each) / math.sqrt(len(each)) for each in tests))
    cells = [
        f"{reached[0]:.0%}" if len(reached) else "never",
        f"{fmean(course.seconds for course in ours) / whole:.0%}",
        f"{ours[0].score_at(0):.2f} / {finals[0]:.2f} / {finals[1]:.2f}",
        f"{fmean(tests[0]) - fmean(tests[1]):+.2f} ± {noise:.2f}",
    ]
    return " | ".join(cells)


def plot(results: dict[tuple[str, int], tuple[list[Course], list[Course]]], file: Path) -> None:
    from matplotlib import pyplot

    names = [*dict.fromkeys(name for name, _ in results)]
    figure, axes = pyplot.subplots(len(SIZES), len(names), figsize=(3.6 * len(names), 5.6), squeeze=False)
    shares = np.linspace(0, 1, 101)
    for (name, trials), (ours, random) in results.items():
        panel, whole = axes[SIZES.index(trials), names.index(name)], fmean(course.seconds for course in random)
        panel.plot(100 * shares, mean_curve(ours, shares * whole), label="pretune's defaults")
        panel.plot(100 * shares, mean_curve(random, shares * whole), label="Random search")
        panel.axhline(fmean(course.leaders[-1]["curve"][-1] for course in random), color="grey", linestyle=":")
        panel.set(title=f"{name}, {trials} trials", xlabel="% of random search's time", ylabel="Best validation H")
    axes[0, 0].legend()
    figure.tight_layout()
    figure.savefig(file, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path, nargs="+")
    parser.add_argument("--searches", type=int, default=200)
    parser.add_argument("--plot", type=Path)
    arguments, definition, results = parser.parse_args(), load_definition(SPACE, {}), {}
    print("| Data | Trials | Reached after | Ended after | Val H: presets / ours / random | Test H, less random's |")
    for file in arguments.tables:
        table = Table(file, definition)
        for trials in SIZES:
            ours = searches(definition, table, arguments.searches, trials=trials)
            random = searches(definition, table, arguments.searches, trials=trials, sampler="random", asha=False)
            results[file.stem, trials] = ours, random
            print(f"| {file.stem} | {trials} | {summary(ours, random)} |", flush=True)
    if arguments.plot:
        plot(results, arguments.plot)


if __name__ == "__main__":
    main()
