"""How a search ends on the terminal: its leaders beside not searching at all, and then its verdict."""

from collections import Counter
from collections.abc import Iterator

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from pretune.config.space import Space
from pretune.config.spec import Spec
from pretune.report import wording
from pretune.report.cells import percent
from pretune.report.sheets import Sheet, cell_text, datasets_sheet, standings_sheet
from pretune.report.tables import printable, table
from pretune.runs.naming import brief, settings_text
from pretune.search.results import RunResult, SearchResult

_LEADERS = 5
_HALVES = (">Val\nH", ">Test\nBase", ">Test\nNew", ">Test\nH")
_ALL_CLASSES = (">Val\nbalanced", ">Test\nbalanced", ">Test\naccuracy")


def summary(result: SearchResult, spec: Spec) -> Iterator[RenderableType]:
    verdict, space = result.verdict, spec.space
    yield terminal_table(datasets_sheet(result.table, space)) if result.table else _leaders(result, space)
    yield _paragraph([*_remarks(result, space), wording.selection(spec.settings), *result.provenance.remarks()])
    if not verdict:
        return
    if result.confirmations and verdict.confirmed:
        yield _paragraph([f"On fresh seeds, {wording.seeds_text(verdict)}:", ""])
        yield terminal_table(standings_sheet(verdict, space))
    if verdict.best.datasets and not result.table:
        yield _paragraph(["On each data set's test images:", ""])
        yield terminal_table(datasets_sheet(verdict.standings, space))
    comparisons = [f"  {wording.comparison_text(each, verdict)}" for each in verdict.comparisons]
    yield _paragraph([wording.headline(verdict), *comparisons, *wording.caveats(verdict)])


def terminal_table(sheet: Sheet) -> Table:
    headings = [">" * sheet.is_numeric(column) + heading for column, heading in enumerate(sheet.headings)]
    return table(headings, ([*map(cell_text, row)] for row in sheet.rows))


def _paragraph(lines: list[str]) -> Text:
    return Text("\n" + "\n".join(map(printable, lines)))


def _leaders(result: SearchResult, space: Space) -> Table:
    best = [result.best] if result.best else []
    others = [
        each for each in result.trials if each.state == "complete" and each.number not in [b.number for b in best]
    ]
    leaders = [*best, *sorted(others, key=_objective, reverse=True)][:_LEADERS]
    balanced = any(trial.balanced for trial in (*result.trials, *result.baselines))
    grid = table(["Run", *(_ALL_CLASSES if balanced else _HALVES), "Settings"])
    grid.columns[0].no_wrap = True
    for rows in (leaders, [*result.baselines, *result.probes[:1]]):
        for trial in rows:
            scores = map(percent, _scores(trial, balanced))
            settings = Text(printable(settings_text(trial.params, space.searched)))
            grid.add_row(_label(trial), *scores, settings, style="bold" if trial == result.best else None)
        grid.add_section()
    return grid


def _objective(trial: RunResult) -> float:
    return trial.balanced.val if trial.balanced else trial.val.h or 0


def _scores(trial: RunResult, balanced: bool) -> tuple[float | None, ...]:
    if not balanced:
        return trial.val.h, trial.test.base, trial.test.new, trial.test.h
    return (trial.balanced.val, trial.balanced.test, trial.test.base) if trial.balanced else (None,) * 3


def _remarks(result: SearchResult, space: Space) -> Iterator[str]:
    states = Counter(trial.state for trial in result.trials)
    counts = ", ".join(f"{states[state]} {state}" for state in ("complete", "pruned", "failed") if states[state])
    yield f"Trials: {counts or 'none'}." + (" Every configuration in the space has run." if result.exhausted else "")
    for runs in (result.baselines, result.trials, result.refits, result.confirmations):
        for failed in [trial for trial in runs if trial.error][:1]:
            yield f"{_label(failed).capitalize()} failed. {failed.error}"
    fixed = [f"{name}={brief(value)}" for name, value in space.fixed.items() if name != "method"]
    if fixed and not result.table:
        yield f"The defaults ran with this search's fixed values: {' '.join(fixed)}"


def _label(trial: RunResult) -> str:
    if trial.role == "baseline":
        return "zero-shot" if trial.params["method"] == "zeroshot" else f"{trial.params['method']} defaults"
    return "linear probe" if trial.role == "probe" else f"{trial.role} {trial.number}"
