"""Read the table of runs that `candidates.py` made. Nothing is trained.

python benchmarks/portfolio.py build TABLE   # prints the portfolio of search_spaces/best.yaml
python benchmarks/portfolio.py judge TABLE   # builds one without each set in turn, and scores it on that set
python benchmarks/portfolio.py rules TABLE   # the regret of each rule that chooses without a new class
"""

import argparse
from collections.abc import Callable, Sequence
from functools import cache
from itertools import combinations
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
import yaml
from candidates import named
from scipy import stats

from pretune.config.request import load_definition
from pretune.model.ensemble import averaged
from pretune.training.evaluator import evaluate

SIZE = 8
_PAPER_VAL_SHOTS = 4
_PENALTIES = (10, 30, 100, 300)


class Table:
    """Each draw of each set is a folder, with a file for each run."""

    def __init__(self, folder: Path) -> None:
        self.draws = {each.name: sorted(each.iterdir()) for each in sorted(folder.iterdir())}
        self.candidates = named("members")

    def mean(self, sets: Sequence[str], figure: Callable[[Path], Any]) -> Any:
        """Every set weighs alike."""
        return np.mean([np.mean([figure(draw) for draw in self.draws[name]], axis=0) for name in sets], axis=0)

    def portfolio(self, without: str | None = None) -> list[str]:
        """Add whichever candidate most raises the ensemble's mean test H, with each prompt once. Cheap ones go first.

        It begins with one that trains nothing, so that a search has a result at once.
        """
        sets, chosen = [name for name in self.draws if name != without], ["frozen+kernel"]

        def merit(name: str) -> float:
            return float(self.mean(sets, lambda draw: scores(draw, frozenset([*chosen, name])))[2])

        while len(chosen) < SIZE:
            used = {name.partition("+")[0] for name in chosen}
            chosen.append(max((name for name in self.candidates if name.partition("+")[0] not in used), key=merit))
        return sorted(chosen, key=lambda name: self.mean(sets, lambda draw: run(draw, name)["seconds"]))

    def best_preset(self, without: str) -> str:
        sets = [name for name in self.draws if name != without]
        return max(named("presets"), key=lambda name: self.mean(sets, lambda draw: scores(draw, frozenset([name])))[2])


@cache
def run(draw: Path, name: str) -> dict[str, Any]:
    with np.load(draw / f"{name}.npz") as arrays:
        return dict(arrays)


@cache
def scores(draw: Path, members: frozenset[str]) -> np.ndarray:
    """Return an ensemble's test Base, New, H and All."""
    runs = [run(draw, name) for name in sorted(members)]
    logits, labels, base_count = (
        np.stack([each["test"] for each in runs]),
        runs[0]["test_labels"],
        int(runs[0]["base_count"]),
    )
    shares, is_trained = torch.full([len(runs)], 1 / len(runs)), torch.arange(logits.shape[2]) < base_count
    found = evaluate(averaged(torch.tensor(logits), shares, is_trained), torch.tensor(labels), base_count).score
    return np.array([found.base, found.new, found.h, found.all])


def interval(differences: Sequence[float]) -> str:
    """Student's 95% interval over the sets, which so allows for other data."""
    half = stats.t.ppf(0.975, len(differences) - 1) * stats.sem(differences)
    return f"{fmean(differences):+.1f} ± {half:.1f}"


def build(table: Table) -> None:
    shared = load_definition("best", {}).space.fixed
    for name in table.portfolio():
        own = {
            key: value for key, value in table.candidates[name].items() if key == "method" or shared.get(key) != value
        }
        print("  -", yaml.safe_dump(own, default_flow_style=True, sort_keys=False, width=999).strip())


def judge(table: Table) -> None:
    """Each line's difference is in H, from the whole portfolio's ensemble."""
    portfolios = {name: table.portfolio(without=name) for name in table.draws}

    def on_validation(draw: Path, names: list[str], count: int) -> list[str]:
        return sorted(names, key=lambda name: -run(draw, name)["objective"])[:count]

    def with_ending(names: list[str], ending: str) -> list[str]:
        return [f"{name.partition('+')[0]}+{ending}" for name in names]

    lines: dict[str, Callable[[Path, list[str]], list[str]]] = {
        "The portfolio's ensemble": lambda draw, names: names,
        "Its best member on validation": lambda draw, names: on_validation(draw, names, 1),
        "Its best four": lambda draw, names: on_validation(draw, names, 4),
        "Its cheapest four": lambda draw, names: names[:4],
        "With the kernel head alone": lambda draw, names: with_ending(names, "kernel"),
        "The same without centring": lambda draw, names: with_ending(names, "uncentred"),
        "With AnchorOPT too": lambda draw, names: [*names, "anchoropt+kernel"],
        "With MMRL++ in the text tower too": lambda draw, names: [*names, "text_mmrlpp+kernel"],
    }
    whole = {
        name: table.mean([name], lambda draw: scores(draw, frozenset(portfolios[draw.parent.name])))
        for name in portfolios
    }
    for title, members in lines.items():

        def figure(draw: Path, members: Callable[[Path, list[str]], list[str]] = members) -> np.ndarray:
            return scores(draw, frozenset(members(draw, portfolios[draw.parent.name])))

        found = {name: table.mean([name], figure) for name in portfolios}
        print(
            f"{title:36}",
            np.mean([*found.values()], axis=0).round(1),
            interval([found[name][2] - whole[name][2] for name in found]),
        )
    for tower in named("towers"):
        draws = [draw for own in table.draws.values() for draw in own if (draw / f"{tower}.npz").exists()]
        pairs = [(draw, frozenset(portfolios[draw.parent.name])) for draw in draws]
        alone = [scores(draw, frozenset([tower]))[2] - scores(draw, names)[2] for draw, names in pairs]
        added = [scores(draw, names | {tower})[2] - scores(draw, names)[2] for draw, names in pairs]
        seconds = fmean(run(draw, tower)["seconds"] for draw in draws)
        print(f"{tower}, on {len(draws)} draws: alone {interval(alone)}, added {interval(added)}, {seconds:.0f} s")


def rules(table: Table) -> None:
    """A search is any half of the configurations. It validates on four images a class, as `protocol: paper` does."""
    names = [*named("tuned")]
    searches = [[*each] for each in combinations(range(len(names)), len(names) // 2)]
    sets = {
        name: [draw for draw in own if (draw / f"{names[0]}.folds.npz").exists()] for name, own in table.draws.items()
    }
    sets = {name: own for name, own in sets.items() if own}

    def on_base(draw: Path, name: str) -> float:
        own = run(draw, name)
        return _objective(own["val"][:, : own["base_count"]], own["val_labels"], int(own["base_count"]))

    def on_folds(draw: Path, name: str) -> float:
        own = run(draw, f"{name}.folds")
        return fmean(_objective(own[f"val{at}"], own[f"labels{at}"], int(own[f"base{at}"])) for at in range(2))

    def regrets(rule: Callable[[Path, str], float]) -> dict[str, float]:
        def regret(draw: Path) -> float:
            merits = np.array([rule(draw, name) for name in names])
            tested = np.array([scores(draw, frozenset([name]))[2] for name in names])
            return fmean(tested[own].max() - tested[own][merits[own] == merits[own].max()].mean() for own in searches)

        return {name: fmean(map(regret, own)) for name, own in sets.items()}

    def penalised(weight: float) -> dict[str, float]:
        return regrets(lambda draw, name: on_base(draw, name) - weight * run(draw, name)["drift"])

    by_weight = {weight: penalised(weight) for weight in _PENALTIES}
    found = {"At random": regrets(lambda draw, name: 0), "base": regrets(on_base), "base_folds": regrets(on_folds)}
    found |= {f"base, less {weight} times the drift": each for weight, each in by_weight.items()}
    found["The same, with the other sets' best weight"] = {
        name: min(by_weight.values(), key=lambda each: sum(each.values()) - each[name])[name] for name in sets
    }
    for title, each in found.items():
        against = interval([each[name] - found["base_folds"][name] for name in sets])
        print(f"{title:44} {fmean(each.values()):.2f}, against base_folds {against}")


def _objective(logits: np.ndarray, labels: np.ndarray, base_count: int) -> float:
    """A fold's held-out classes also have their shots, which come after the others."""
    places = np.array([(labels[:at] == label).sum() for at, label in enumerate(labels)])
    spare = np.array(
        [place >= (labels == 0).sum() and label >= base_count for place, label in zip(places, labels, strict=True)]
    )
    kept = (places < _PAPER_VAL_SHOTS) | spare
    return evaluate(torch.tensor(logits[kept]), torch.tensor(labels[kept]), base_count).objective()


def main() -> None:
    commands = {"build": build, "judge": judge, "rules": rules}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=commands)
    parser.add_argument("table", type=Path)
    arguments = parser.parse_args()
    commands[arguments.command](Table(arguments.table))


if __name__ == "__main__":
    main()
