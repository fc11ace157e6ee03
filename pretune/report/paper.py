"""A paper's tables as sheets: the scores, one row's differences from its rivals, and the ablation."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise, product

from pretune.config.space import Space
from pretune.decision.cells import by_arm
from pretune.decision.table import Difference, Line, Table, figure_of
from pretune.errors import some
from pretune.formatting import SCORE_HEADINGS, SCORE_NAMES, percent
from pretune.parts.core.admission import NONE
from pretune.parts.core.parameter import Params
from pretune.parts.core.registry import BUILT_IN
from pretune.report.runs import objective
from pretune.report.sheets import TICK, Cell, Sheet, signed
from pretune.results import exact
from pretune.store.run import brief, ranked, settings_text

_CONTEXT, _MEAN_OF_HS = "Context", "mean_of_hs"
_PARTS = [
    name
    for name in dict.fromkeys(part.key() for part in BUILT_IN.parts)
    if name in BUILT_IN.parameters and name != "optimizer"
]


@dataclass(frozen=True)
class Captioned:
    """A sheet, with what its reader must know."""

    sheet: Sheet
    caption: str


def scores_table(table: Table) -> Captioned:
    """Published figures stand below ours, and do not compete for the best."""
    metrics = _metrics(table)
    columns = [
        (data, metric)
        for data in table.columns
        for metric in metrics
        if any(_figure(line, data, metric) is not None for line in table.lines)
    ]
    if _has_published_average(table) and not table.search.on_all_classes:
        metrics, columns = metrics | {_MEAN_OF_HS: "Mean of Hs"}, [*columns, (table.average, _MEAN_OF_HS)]
    shows_runs = len({line.summary.runs for line in table.lines if line.group.kind != "zeroshot"}) > 1
    rows: list[list[Cell]] = []
    ours: list[tuple[int, Line]] = []
    for line in table.lines:
        ours.append((len(rows), line))
        rows.append(
            [*_head(table, line), *[line.summary.runs] * shows_runs, *(_figure(line, *each) for each in columns)]
        )
        theirs = [getattr(line.published.get(data), metric, None) for data, metric in columns]
        if any(figure is not None for figure in theirs):
            rows.append([*_head(table, line, " (published)"), *[None] * shows_runs, *theirs])
    first = ["Method", *["Shots"] * table.has_several_shots, *["Seeds"] * shows_runs]
    sheet = Sheet(
        [*first, *(metrics[metric] for _, metric in columns)],
        rows,
        [*[""] * len(first), *(_column_title(table, data) for data, _ in columns)],
        _best(rows, ours, range(len(first), len(first) + len(columns))),
        _rules(ours),
    )
    return Captioned(sheet, " ".join(_about_scores(table)))


def _has_published_average(table: Table) -> bool:
    return len(table.search.manifest.datasets) > 1 and any(table.average in line.published for line in table.lines)


def _about_scores(table: Table) -> Iterator[str]:
    seeds = max(line.summary.runs for line in table.lines)
    yield f"Test scores, as means over {seeds} seeds." if seeds > 1 else "Test scores, of one seed."
    if not table.search.on_all_classes:
        yield "Each H is that of the Base and the New beside it, and so may differ from the mean of the seeds' own."
        if _has_published_average(table):
            yield "Some papers, such as PRE's, give the mean of Hs as their average H."
    if searched := [row.name for row in table.search.manifest.rows if row.is_search]:
        trials = table.search.settings.trials
        yield f"Searched, each with a budget of {trials} trials on a data set: {some(searched, 20)}."
    shown = {line.name for line in table.lines}
    if missing := [row.name for row in table.search.manifest.rows if row.name not in shown]:
        yield f"These rows have no test scores: {some(missing, 20)}."
    for line in (line for line in table.lines if line.summary.failed):
        yield f"{line.summary.failed} of the runs of {line.name} failed, and are left out."


def differences_table(table: Table, name: str) -> Captioned | None:
    differences = [*table.differences(name)]
    if not differences:
        return None
    own, metric = differences[0].line.name, table.metric

    def row(each: Difference) -> list[Cell]:
        overall, shots = each.overall, [each.line.shots] * table.has_several_shots
        points = [
            *(column.difference for column in each.by_column.values()),
            overall.difference,
            overall.low,
            overall.high,
        ]
        return [
            each.rival.name,
            *shots,
            *(None if figure is None else signed(figure) for figure in points),
            _finding(each),
        ]

    total = "Average" if differences[0].by_column else SCORE_HEADINGS[metric].capitalize()
    headings = [
        f"{own} against",
        *["Shots"] * table.has_several_shots,
        *differences[0].by_column,
        total,
        "Low",
        "High",
        "Finding",
    ]
    covered = (
        "seeds and test images"
        if all(each.seeds > 1 for each in differences)
        else "test images, and seeds where there are several"
    )
    caption = (
        f"The test {SCORE_NAMES[metric]} of {own} less each rival's, paired by seed and by image. Low and High bound "
        f"{'the average' if differences[0].by_column else 'it'} over {covered}, at 95% for all the rivals together."
    )
    if differences[0].by_column and metric == "h":
        caption += " The average compares the Hs of the mean Base and New, and so is not the mean of its row."
    return Captioned(Sheet(headings, [*map(row, differences)]), caption)


def _finding(difference: Difference) -> str:
    if not difference.within_noise:
        return "better" if difference.overall.difference > 0 else "worse"
    return "within noise" if difference.overall.within_noise else "needs more seeds"


def ablation_table(table: Table) -> Captioned | None:
    """Each part and each given value in which the lines differ gets a column."""
    lines = [line for line in table.lines if line.group.kind in ("trial", "defaults")]
    traits = [_traits(line, table) for line in lines]
    names = [name for name in dict.fromkeys(name for each in traits for name in each) if _differs(name, traits)]
    if not names:
        return None
    metrics, rows = _metrics(table), list[list[Cell]]()
    for line, own in zip(lines, traits, strict=True):
        first = next(each for each in lines if each.shots == line.shots)
        now, then = (_figure(each, table.average, table.metric) for each in (line, first))
        change = None if line is first or now is None or then is None else signed(exact(now) - exact(then))
        scores = (_figure(line, table.average, metric) for metric in metrics)
        rows.append([*_head(table, line), *(own.get(name, "") for name in names), *scores, change])
    headings = ["Method", *["Shots"] * table.has_several_shots, *names, *metrics.values(), "Change"]
    scored, placed = range(len(headings) - 1 - len(metrics), len(headings) - 1), [*enumerate(lines)]
    over = ", as means over the data sets" if table.search.manifest.datasets[1:] else ""
    caption = f"Each row's parts and test scores{over}, and its change in {SCORE_NAMES[table.metric]} from the first."
    return Captioned(Sheet(headings, rows, bold=_best(rows, placed, scored), rules=_rules(placed)), caption)


def searched_table(table: Table) -> Captioned | None:
    """Return what each row's search found."""
    search, rows = table.search, list[list[Cell]]()
    candidates = by_arm(run for run in search.runs if run.state != "running")
    for row in search.manifest.rows:
        for each in row.searches:
            for best in ranked(candidates[each.arm], "candidate")[:1]:
                values = settings_text(best.params, Space.of_document(each.parameters).searched)
                rows.append(
                    [row.name, each.only or "all", each.shots, len(candidates[each.arm]), objective(best), values]
                )
    headings = ["Method", "Data", "Shots", "Trials", f"Val {SCORE_HEADINGS[search.val_metric]}", "Chosen"]
    caption = f"What each row's search chose, on the draw of seed {search.settings.seed}. No test image had a say."
    return Captioned(Sheet(headings, rows), caption) if rows else None


def _traits(line: Line, table: Table) -> dict[str, str]:
    """Return its parts, and its values of what the user gave for any line."""
    manifest, configurations = table.search.manifest, line.group.ended[0].configurations
    own = [name for name in manifest.own_parameters or [] if isinstance(configurations[0].get(name), bool)]
    searched = Space.of_document(line.row.parameters).searched if line.row else {}
    traits = {_CONTEXT: TICK if "context_length" in configurations[0] else ""}
    if "based_on" in configurations[0]:
        traits[configurations[0]["method"]] = TICK
    for name in dict.fromkeys([*_PARTS, *own, *manifest.given]):
        if any(name in params for params in configurations):
            texts = {_value_text(name, params) for params in configurations}
            traits[name] = "searched" if name in searched else texts.pop() if len(texts) == 1 else "by data set"
    return traits


def _value_text(name: str, params: Params) -> str:
    value = params.get(name)
    if (
        value is None
        or value is False
        or value == NONE
        or (name in _PARTS and value == BUILT_IN.parameters[name].default)
    ):
        return ""
    return TICK if value is True else brief(value)


def _differs(name: str, traits: list[dict[str, str]]) -> bool:
    """A value that merely does not apply to some lines tells nothing more of them."""
    is_a_part = name in _PARTS or any(each.get(name) == TICK for each in traits)
    return len({each.get(name, "") for each in traits if is_a_part or name in each}) > 1


def _metrics(table: Table) -> dict[str, str]:
    if table.search.on_all_classes:
        return {"base": "Accuracy", "balanced": "Balanced"}
    return {metric: SCORE_HEADINGS[metric] for metric in ("base", "new", "h", table.metric)}


def _figure(line: Line, column: str, metric: str) -> float | None:
    if metric == _MEAN_OF_HS:
        return line.summary.mean_of_hs
    return figure_of(line.figures[column], metric) if column in line.figures else None


def _column_title(table: Table, column: str) -> str:
    return (
        column.capitalize() if column.startswith("average") and column not in table.search.manifest.datasets else column
    )


def _head(table: Table, line: Line, mark: str = "") -> list[Cell]:
    return [line.name + mark, *[line.shots] * table.has_several_shots]


def _rules(placed: list[tuple[int, Line]]) -> frozenset[int]:
    return frozenset(at for (_, before), (at, line) in pairwise(placed) if before.shots not in (None, line.shots))


def _best(rows: list[list[Cell]], placed: list[tuple[int, Line]], columns: range) -> frozenset[tuple[int, int]]:
    """Lines compete at equal shots, and zero-shot with all. Figures that are printed alike are equally good."""
    best = set()
    for shots, column in product({line.shots for _, line in placed} - {None}, columns):
        cells = {at: rows[at][column] for at, line in placed if line.shots in (shots, None)}
        printed = {at: float(percent(cell)) for at, cell in cells.items() if isinstance(cell, float)}
        best |= {(at, column) for at, figure in printed.items() if len(printed) > 1 and figure == max(printed.values())}
    return frozenset(best)
