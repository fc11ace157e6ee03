"""What a better score costs, in arithmetic for each image that is classified."""

from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from pretune.decision.search import Search
from pretune.report.page import charts
from pretune.report.page.blocks import Chart, Columns, Paragraph, Section, Table
from pretune.report.runs import baselines, heading, metric, objective, ruled_out_remarks
from pretune.report.sheets import Cell, Number, Sheet
from pretune.report.spaces import whole_space
from pretune.store.run import Run, ended_trials, settings_text, subject

_TITLE = "Score against cost"
# Ratios of the dearest to the cheapest.
_ALIKE = 1.01
_FAR_APART = 20


def cost_section(search: Search) -> Section:
    trials = _costed(ended_trials(search.runs))
    defaults, zero_shot = (_costed(baselines(search, zero_shot=each)) for each in (False, True))
    if not (runs := [*trials, *defaults, *zero_shot]):
        return Section.absent(_TITLE, " ".join(["No run has a measured cost.", *ruled_out_remarks(search)]))
    low, high = min(map(_gflops, runs)), max(map(_gflops, runs))
    if high <= _ALIKE * low:
        amount = f"{_text(high)} GFLOPs an image" + ("" if _text(low) == _text(high) else ", to within 1%")
        sentence = f"Every run with a score takes {amount}, so none has paid more for it than another."
        return Section(_TITLE, [Paragraph(" ".join([sentence, *_limit_remarks(search)]))])

    complete = [run for run in runs if run.state == "complete"]
    front, limit = _front(complete), search.settings.max_gflops

    def paint(axes: Axes) -> None:
        for state, colour in (("pruned", charts.MUTED), ("complete", charts.ACCENT)):
            charts.dots(axes, [_point(trial) for trial in trials if trial.state == state], colour, state)
        charts.dots(axes, [*map(_point, defaults)], charts.RIVAL, "defaults", "D")
        charts.dots(axes, [*map(_point, zero_shot)], charts.RIVAL, "zero-shot", "^")
        if front:
            costs, scores = zip(*map(_point, front), strict=True)
            label = "best for its cost"
            axes.step(
                costs, scores, "o-", where="post", color=charts.BEST, linewidth=1.2, ms=9, mfc="none", label=label
            )
        if limit:
            axes.axvline(limit, color=charts.CUT, linewidth=1, linestyle="--", label="limit")
        _scale(axes, max(high, limit or 0) / low)

    svg = charts.draw(paint, "GFLOPs an image", f"Validation {metric(search)} (%)")
    caption = " ".join(["A multiply-add counts as two FLOPs.", *_limit_remarks(search)])
    table = Table(_sheet(front, search), "The complete runs that beat every cheaper one on validation.", limit=10)
    blocks = Columns([Chart(svg, "Each run's validation score by its cost", caption), *([table] if front else [])])
    return Section(_TITLE, [blocks], {"costs": _sheet(sorted(complete, key=_gflops), search)})


def _limit_remarks(search: Search) -> list[str]:
    limit = search.settings.max_gflops
    remarks = [*ruled_out_remarks(search)] or ([f"The limit is {limit:g} GFLOPs."] if limit else [])
    if len(search.settings.sources) > 1:
        remarks.append("Costs are means over the data sets" + (", and the limit holds for each." if limit else "."))
    return remarks


def _scale(axes: Axes, ratio: float) -> None:
    if ratio > _FAR_APART:
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 3) if ratio < 1000 else (1,)))
        axes.xaxis.set_minor_formatter(NullFormatter())
    else:
        axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))


def _front(runs: list[Run]) -> list[Run]:
    """Return those that beat all that cost no more, the cheapest first."""
    front: list[Run] = []
    for run in sorted(runs, key=lambda run: (_gflops(run), -objective(run))):
        if not front or objective(run) > objective(front[-1]):
            front.append(run)
    return front


def _sheet(runs: list[Run], search: Search) -> Sheet:
    searched = whole_space(search).searched

    def row(run: Run) -> list[Cell]:
        settings = "" if run.params["method"] == "zeroshot" else settings_text(run.params, searched)
        return [subject(run), Number(_gflops(run), _text(_gflops(run))), objective(run), settings]

    return Sheet(["Run", "GFLOPs", heading(search), "Settings"], [*map(row, runs)])


def _costed(runs: list[Run]) -> list[Run]:
    return [run for run in runs if run.result and run.result.cost and run.result.cost.flops]


def _point(run: Run) -> tuple[float, float]:
    return _gflops(run), objective(run)


def _gflops(run: Run) -> float:
    assert run.result
    assert run.result.cost
    return run.result.cost.flops / 1e9


def _text(gflops: float) -> str:
    return f"{gflops:.4g}"
