"""How a search ends on the terminal: its leaders beside not searching at all, and then its verdict."""

from collections.abc import Iterator

from rich.console import RenderableType
from rich.table import Table as Grid
from rich.text import Text

from pretune.config.space import Space
from pretune.decision import wording
from pretune.decision.search import Search
from pretune.decision.table import Table
from pretune.decision.verdict import Verdict
from pretune.decision.wording import SETTLED
from pretune.formatting import percent
from pretune.report.evidence import Reruns, arms_caption, arms_sheet
from pretune.report.paper import differences_table, scores_table, searched_table
from pretune.report.runs import (
    heading,
    is_edited,
    objective,
    outside_remarks,
    ruled_out_remarks,
    ruled_out_standings,
    state_of,
    states_text,
    whole_space,
)
from pretune.report.sheets import Sheet, cell_text, datasets_sheet, printable, standings_sheet, table
from pretune.store.run import SEARCH_ROLES, Run, fitted, ranked, settings_text

_LEADERS = 5
_COLUMNS = 9
_HALVES = (">Test\nBase", ">Test\nNew", ">Test\nH", ">Test\nAll")
_ALL_CLASSES = (">Test\nbalanced", ">Test\naccuracy")


def summary(search: Search) -> Iterator[RenderableType]:
    if search.settings.rows:
        yield from paper_tables(Table.of(search))
        yield _paragraph([*_remarks(search), *wording.stamp(search)])
        return
    verdict, space = search.verdict, whole_space(search)
    if search.confirmed and not search.table:
        yield Text(wording.own_runs(search) + "\n")
    yield terminal_table(datasets_sheet(search.table, space)) if search.table else _leaders(search, space)
    yield _paragraph([*_remarks(search), *wording.stamp(search)])
    if search.settings.equal_budget:
        yield _paragraph([arms_caption(search), ""])
        yield _narrow_table(arms_sheet(search))
    if not verdict:
        return
    if verdict.confirmed and len(search.settings.draws) == 1:
        yield _paragraph([f"On fresh seeds, {wording.seeds_text(verdict)}:", ""])
        yield terminal_table(standings_sheet(verdict, space))
    if verdict.best.datasets and not search.table:
        yield _paragraph(["On each data set's test images:", ""])
        yield terminal_table(datasets_sheet(verdict.standings, space))
    reruns = Reruns(search)
    if reruns.uncounted:
        yield _paragraph([reruns.caption(), ""])
        yield _narrow_table(reruns.sheet())
    yield _paragraph([*_conclusion(search, verdict), *reruns.findings()])


def paper_tables(paper: Table) -> Iterator[RenderableType]:
    """The scores come last, so that they stay on the screen with their differences."""
    if not paper.lines:
        return
    name = paper.main_name
    for each in filter(
        None, [searched_table(paper), scores_table(paper), differences_table(paper, name) if name else None]
    ):
        for block in each.sheet.blocks(_COLUMNS):
            yield from (terminal_table(block), Text("\n", end=""))
        yield Text(printable(each.caption) + "\n")


def terminal_table(sheet: Sheet) -> Grid:
    """A group's heading stands above its first column."""
    headings = [*sheet.headings]
    for column, group in enumerate(sheet.groups):
        is_first = group not in sheet.groups[:column]
        headings[column] = f"{group * is_first}\n{headings[column]}"
    grid = table([f">{text}" if sheet.is_numeric(column) else text for column, text in enumerate(headings)])
    for at, row in enumerate(sheet.rows):
        grid.add_row(
            *(
                Text(printable(cell_text(cell)), "bold" if (at, column) in sheet.bold else "")
                for column, cell in enumerate(row)
            )
        )
    return grid


def _narrow_table(sheet: Sheet) -> Grid:
    """Give each word of a heading a line, so that the table fits 80 columns."""
    return terminal_table(Sheet([text.replace(" ", "\n") for text in sheet.headings], sheet.rows))


def _paragraph(lines: list[str]) -> Text:
    return Text("\n" + "\n".join(map(printable, lines)))


def _conclusion(search: Search, verdict: Verdict) -> Iterator[str]:
    best = verdict.best
    comparisons = [f"  {wording.comparison_text(each, verdict)}" for each in verdict.comparisons]
    is_classifier = len(search.qualities) == 1
    if is_classifier:
        [quality] = search.qualities.values()
        yield from (wording.classifier_headline(best.name, quality), *comparisons)
        yield from wording.classifier_facts(quality, verdict, search.best.number if search.best else None)
    else:
        yield from (wording.headline(verdict), *comparisons)
    yield from outside_remarks(best.name, best.params, search)
    yield from wording.caveats(verdict, of_classifier=is_classifier, ruled_out=ruled_out_standings(search))
    for ensemble in reversed(verdict.ensembles):  # so that a winner stands last
        yield from ("", wording.ensemble_headline(ensemble, verdict))
        yield from (f"  {wording.comparison_text(each, verdict, ensemble)}" for each in ensemble.comparisons)
        yield wording.ensemble_facts(ensemble)


def _leaders(search: Search, space: Space) -> Grid:
    leaders, chosen = ranked(search.runs)[:_LEADERS], search.chosen
    leaders += [chosen] if chosen and chosen not in leaders else []
    val = ">" + heading(search).replace(" ", "\n")
    grid = table(["Run", val, *(_ALL_CLASSES if search.on_all_classes else _HALVES), "Settings"])
    grid.columns[0].no_wrap = True
    averaged = [run for run in search.ensembles if not run.averages_seeds]
    for rows in filter(None, (averaged, leaders, [*_ended(search, "baseline"), *_ended(search, "probe")[:1]])):
        for run in rows:
            scores = map(percent, _scores(run, search))
            settings = Text(printable(settings_text(run.params, space.searched)))
            grid.add_row(
                _label(run),
                *scores,
                settings,
                style="bold" if run is next(iter(averaged), search.winning_trial) else None,
            )
        grid.add_section()
    return grid


def _ended(search: Search, role: str) -> list[Run]:
    return [run for run in search.current if run.role == role and run.state != "running"]


def _scores(run: Run, search: Search) -> tuple[float | None, ...]:
    result = (fitted(run, search.runs) or run).result
    if not result:
        return (None,) * (1 + len(_ALL_CLASSES if search.on_all_classes else _HALVES))
    if search.on_all_classes:
        return objective(run), result.balanced.test if result.balanced else None, result.test.base
    is_on_other_images = run.role == "ensemble" and search.settings.validation.needs_refit
    return (
        None if is_on_other_images else objective(run),
        result.test.base,
        result.test.new,
        result.test.h,
        result.test.all,
    )


def _remarks(search: Search) -> Iterator[str]:
    yield f"Trials: {states_text(search)}." + (
        " Every configuration in the space has run." if search.is_exhausted else ""
    )
    if search.outdated:
        yield f"Superseded runs, which stay in the folder and are in no table: {len(search.outdated):,}."
    if search.is_settled:
        yield SETTLED
    if is_edited(search):
        yield f"They are from {len(search.manifest.spaces)} versions of the space, which the report lists."
    for role in SEARCH_ROLES:
        for failed in [run for run in _ended(search, role) if state_of(run) == "failed"][:1]:
            yield f"{failed.row or _label(failed).capitalize()} failed. {failed.error}"
    yield from ruled_out_remarks(search)


def _label(run: Run) -> str:
    if run.role == "baseline":
        return "zero-shot" if run.params["method"] == "zeroshot" else f"{run.params['method']} defaults"
    if run.role == "ensemble":
        return "ensemble"
    return "linear probe" if run.role == "probe" else f"{run.role} {run.number}"
