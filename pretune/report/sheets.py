"""A search's tables, apart from any medium."""

from collections.abc import Iterator
from dataclasses import dataclass

from pretune.config.space import Space
from pretune.decision.groups import Figures, GroupSummary, Spread
from pretune.decision.verdict import Verdict
from pretune.report.cells import SCORE_HEADINGS, percent
from pretune.store.run import settings_text


@dataclass(frozen=True)
class Number:
    """A cell's number that is no percentage. People read its text, and programs its value."""

    value: float
    text: str

    def __str__(self) -> str:
        return self.text


Cell = str | int | float | Number | Spread | None
"""A float is a percentage."""


@dataclass(frozen=True)
class Sheet:
    """Headings and rows of values, from which the terminal, the page and the files each make their table."""

    headings: list[str]
    rows: list[list[Cell]]

    def is_numeric(self, column: int) -> bool:
        return not any(isinstance(row[column], str) for row in self.rows)


def cell_text(cell: Cell) -> str:
    if isinstance(cell, Spread):
        return percent(cell.mean) + ("" if cell.sd is None else f" ± {percent(cell.sd)}")
    if isinstance(cell, float):
        return percent(cell)
    return "-" if cell is None else str(cell)


def signed(points: float) -> Number:
    stored = round(points, 2)
    return Number(stored, f"{stored:+.1f}")


def is_numbered(standing: GroupSummary) -> bool:
    """Tell whether a trial is known only by its number. With an equal budget, each value's best has that name."""
    return standing.name == f"trial {standing.trial}"


def standings_sheet(verdict: Verdict, space: Space) -> Sheet:
    balanced = verdict.metric == "balanced"
    val = f"Val {SCORE_HEADINGS[verdict.val_metric]}"
    tests = ["Test balanced", "Test accuracy"] if balanced else ["Test Base", "Test New", "Test H", "Test All"]

    def test_scores(test: Figures) -> list[Cell]:
        return [test.balanced, test.base] if balanced else [test.base, test.new, test.h, test.all]

    rows: list[list[Cell]] = [
        [
            each.name,
            each.runs,
            each.val,
            *test_scores(each.test),
            "" if each.kind == "zeroshot" else settings_text(each.params, space.searched),
        ]
        for each in verdict.standings
    ]
    return Sheet(["Configuration", "Runs", val, *tests, "Settings"], rows)


def datasets_sheet(standings: list[GroupSummary], space: Space) -> Sheet:
    """Return test scores as papers give them: a row for each configuration on each data set, and for its average."""
    balanced, several = any(each.test.balanced for each in standings), any(each.datasets for each in standings)
    shots = len({each.shots for each in standings} - {None}) > 1
    scores = ["Balanced", "Accuracy"] if balanced else ["Base", "New", "H of means", "Mean of Hs", "H by seed", "All"]
    wanted = {"Shots": shots, "Data": several, "Mean of Hs": several}
    headings = [name for name in ("Configuration", "Shots", "Data", "Runs", *scores) if wanted.get(name, True)]

    def rows(each: GroupSummary) -> Iterator[list[Cell]]:
        name = (settings_text(each.params, space.searched) if is_numbered(each) else "") or each.name
        parts: list[tuple[str, Figures, float | None]] = [(data, part, None) for data, part in each.datasets.items()]
        for data, part, mean_of_hs in [*parts, ("average", each.test, each.mean_of_hs)]:
            cells: dict[str, Cell] = {"Configuration": name, "Shots": each.shots, "Data": data, "Runs": each.runs}
            cells |= {"Balanced": part.balanced, "Accuracy": part.base, "Base": part.base, "New": part.new}
            cells |= {"H of means": part.h_of_means, "Mean of Hs": mean_of_hs, "H by seed": part.h, "All": part.all}
            yield [cells[heading] for heading in headings]

    return Sheet(headings, [row for each in standings for row in rows(each)])
