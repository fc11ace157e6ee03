"""The sections that a paper is made from."""

from collections.abc import Iterator
from dataclasses import replace

from pretune.decision import table as tables
from pretune.decision.groups import summary_of
from pretune.decision.wording import judged_runs
from pretune.report.evidence import arms_text, with_budgets
from pretune.report.figures import plots_of
from pretune.report.page.blocks import Block, Paragraph, Section, Table, TableName
from pretune.report.paper import Captioned, ablation_table, differences_table, scores_table, searched_table
from pretune.report.runs import whole_space
from pretune.report.sheets import datasets_sheet

_ROWS, _COLUMNS = 150, 12


def paper_sections(table: tables.Table, main_row: str | None) -> Iterator[Section]:
    """A search without test scores has none. Where one winner is the point, all but the first are folded."""
    if not table.lines:
        return
    search, name = table.search, main_row or table.main_name
    runs = "" if search.settings.is_grid else judged_runs(search)
    found: dict[TableName, tuple[str, Captioned | None]] = {
        "paper-table": ("Table for a paper", scores_table(table)),
        "differences": ("Differences", differences_table(table, name) if name else None),
        "ablation": ("Ablation", ablation_table(table)),
        "searches": ("What the searches chose", searched_table(table)),
        "spreads": ("Over the seeds", _spreads(table)),
    }
    for file, (title, each) in found.items():
        if each is None:
            continue
        # Bold marks each column's best test score, which beside a verdict would pass for the winner.
        shown = replace(each, sheet=replace(each.sheet, bold=frozenset())) if search.winner else each
        blocks = [*_blocks(shown), *(_figures(table) if file == "paper-table" else ())]
        is_open = file != "spreads" if search.settings.is_grid else file == "paper-table" and not search.reviews
        yield Section(title, blocks, {file: each.sheet}, "wide" if is_open else "folded", each.caption, runs)


def _blocks(each: Captioned) -> Iterator[Block]:
    *first, last = each.sheet.blocks(_COLUMNS)
    yield from (Table(block, limit=_ROWS) for block in first)
    yield Table(last, each.caption, limit=_ROWS)


def _figures(table: tables.Table) -> Iterator[Paragraph]:
    if files := [*plots_of(table)]:
        yield Paragraph(f"Figures beside this page, with bars of one standard deviation: {', '.join(files)}.", "quiet")


def _spreads(table: tables.Table) -> Captioned:
    search = table.search
    standings = [*map(summary_of, search.table_groups)]
    sheet = datasets_sheet(standings, whole_space(search))
    if search.settings.equal_budget:
        sheet = with_budgets(sheet, search)
    has_seeds = any(each.runs > 1 for each in standings)
    meanings = {
        "Runs": "Test scores, as mean ± sd over seeds." if has_seeds else "Test scores, of one run each.",
        "H of means": "H of means is the H of the mean Base and the mean New.",
        "Mean of Hs": "Mean of Hs averages that over the data sets. Papers print either as the average.",
        "H by seed": "H by seed averages each seed's own H.",
    }
    sentences = [text for heading, text in meanings.items() if heading in sheet.headings]
    if search.settings.equal_budget:
        sentences.append(f"{arms_text(search)} Trials and training time are those of its search, without the reruns.")
    return Captioned(sheet, " ".join(sentences))
