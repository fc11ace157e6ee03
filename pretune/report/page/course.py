"""How the search went: its progress, the trials' learning curves, and what a better score costs."""

import math
from collections import Counter
from itertools import accumulate

from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from pretune.decision.budget import rung_epochs, rung_objectives
from pretune.decision.search import Search
from pretune.formatting import duration
from pretune.report.page.blocks import (
    ACCENT,
    CUT,
    MUTED,
    RIVAL,
    WINNER,
    Block,
    Chart,
    Columns,
    Paragraph,
    Section,
    Table,
    dots,
    draw,
)
from pretune.report.runs import baselines, heading, metric, objective, ruled_out_remarks, whole_space
from pretune.report.sheets import Cell, Number, Sheet
from pretune.results import without_tie_break
from pretune.store.run import Run, ended_trials, settings_text, subject

_CURVES = 120

_TITLE = "Score against cost"
# Ratios of the dearest to the cheapest.
_ALIKE = 1.01
_FAR_APART = 20


def working_times(runs: list[Run]) -> list[tuple[float, Run]]:
    """Return each ended run with the seconds up to its end in which any run was going, the earliest first."""
    ended = sorted((run for run in runs if run.state != "running"), key=lambda run: run.started)
    idle, reached, times = 0.0, 0.0, []
    for run in ended:
        idle += max(0.0, run.started - reached)
        reached = max(reached, run.started, run.ended)
        times.append((max(run.started, run.ended) - idle, run))
    return sorted(times, key=lambda pair: pair[0])


def progress_section(search: Search) -> Section:
    title = "Progress over time"
    times = [(at, run) for at, run in working_times(search.runs) if run.role == "trial" and run.result]
    if not times:
        return Section.absent(title, "No trial has a score.", "half")
    total = times[-1][0]
    unit, seconds = "Seconds", 1
    if total > 3 * 3600:
        unit, seconds = "Hours", 3600
    elif total > 3 * 60:
        unit, seconds = "Minutes", 60
    complete, pruned = (
        [(at / seconds, objective(trial)) for at, trial in times if trial.state == state]
        for state in ("complete", "pruned")
    )

    def paint(axes: Axes) -> None:
        dots(axes, pruned, MUTED, "pruned")
        dots(axes, complete, ACCENT, "complete")
        if complete:
            ats, scores = zip(*complete, strict=True)
            best = [*accumulate(scores, max)]
            axes.step(
                [*ats, total / seconds],
                [*best, best[-1]],
                where="post",
                color=ACCENT,
                linewidth=1,
                label="highest so far",
            )
        for name, dashes in (("defaults", "--"), ("zero-shot", ":")):
            for rival in baselines(search, zero_shot=name == "zero-shot"):
                axes.axhline(objective(rival), color=RIVAL, linewidth=1, linestyle=dashes, label=name)
        axes.set_xlim(0, 1.04 * total / seconds or 1)

    caption = f"Each trial where it ended, over {duration(total)} of work. Pauses, in which nothing ran, are left out."
    svg = draw(paint, f"{unit} of work", f"Validation {metric(search)} (%)")
    return Section(title, [Chart(svg, "The highest validation score so far", caption)], layout="half")


def curves_section(search: Search) -> Section:
    title, settings = "Learning curves", search.settings
    trials = [trial for trial in ended_trials(search.runs) if trial.result and trial.epochs]
    if not trials:
        return Section.absent(title, "No trained trial has a score.")
    alike = len({trial.params["epochs"] for trial in trials}) == 1
    shown = trials[:: math.ceil(len(trials) / _CURVES)]
    best = search.winning_trial if search.winning_trial in trials else None

    def place(trial: Run, epoch: int) -> float:
        return float(epoch if alike else 100 * epoch / trial.params["epochs"])

    def curve(trial: Run) -> list[tuple[float, float]]:
        return [
            (place(trial, point.epoch), without_tie_break(point.objective, point.val, point.balanced))
            for point in trial.curve
            if point.objective is not None
        ]

    def paint(axes: Axes) -> None:
        for state, colour in (("pruned", MUTED), ("complete", ACCENT)):
            if lines := [curve(trial) for trial in shown if trial.state == state]:
                alpha = 0.8 if len(shown) < 40 else 0.45
                axes.add_collection(LineCollection(lines, colors=colour, linewidths=1, alpha=alpha, label=state))
        # A trial of one epoch has a curve of one point.
        dots(axes, [curve(trial)[0] for trial in shown if len(curve(trial)) == 1], ACCENT)
        dots(axes, [curve(each)[-1] for each in shown if each.state == "pruned"], CUT, "ASHA's cut", "X")
        if best:
            axes.plot(
                *zip(*curve(best), strict=True), color=WINNER, linewidth=2, label=f"the winner, trial {best.number}"
            )
        longest = max(trials, key=lambda trial: int(trial.params["epochs"]))
        for epoch in set(rung_epochs(longest, settings)):
            axes.axvline(place(longest, epoch), color=RIVAL, linewidth=0.8, linestyle=":", label="rung")
        axes.xaxis.set_major_locator(MaxNLocator(7, steps=[1, 2, 5, 10], integer=True))
        axes.autoscale_view()

    caption = f"Validation {metric(search)} of each trial as it trained."
    if len(shown) < len(trials):
        caption = f"Validation {metric(search)} of {len(shown)} trials, taken evenly from the {len(trials):,}."
    if not alike:
        caption += " Schedules differ in length, and the rungs that are drawn are the longest's."
    along = "Epoch" if alike else "Share of the trial's epochs (%)"
    svg = draw(paint, along, f"Validation {metric(search)} (%)")
    rungs = _rungs(search, trials)
    if not rungs.rows:
        return Section(title, [Columns([Chart(svg, "Learning curves", f"{caption} ASHA judged no trial.")])])
    spent, whole = sum(trial.epochs for trial in trials), sum(trial.params["epochs"] for trial in trials)
    rivals = f"those before it of the same {settings.equal_budget}" if settings.equal_budget else "those before it"
    saving = (
        f"At each rung, ASHA lets about one trial in {settings.reduction:g} go on, judged against {rivals}. "
        f"These trials ran {spent:,} of their {whole:,} epochs. A cut trial might have caught up later."
    )
    blocks: list[Block] = [Chart(svg, "Learning curves with ASHA's cuts", caption), Table(rungs, saving)]
    return Section(title, [Columns(blocks)], {"rungs": rungs})


def _rungs(search: Search, trials: list[Run]) -> Sheet:
    reached, cut, epochs = Counter[int](), Counter[int](), dict[int, set[int]]()
    for trial in trials:
        rungs = rung_objectives(trial, search.settings)
        reached.update(rungs.keys())
        cut.update([max(rungs)] if rungs and trial.state == "pruned" else [])
        for rung in rungs:
            epochs.setdefault(rung, set()).add(rung_epochs(trial, search.settings)[rung])
    rows: list[list[Cell]] = [
        [rung + 1, min(at) if len(at) == 1 else f"{min(at)} to {max(at)}", reached[rung], cut[rung]]
        for rung, at in sorted(epochs.items())
    ]
    return Sheet(["Rung", "Epoch", "Trials judged", "Cut"], rows)


def cost_section(search: Search) -> Section:
    trials = _costed(ended_trials(search.runs))
    defaults, zero_shot = (_costed(baselines(search, zero_shot=each)) for each in (False, True))
    if not (runs := [*trials, *defaults, *zero_shot]):
        return Section.absent(_TITLE, " ".join(["No run has a measured cost.", *ruled_out_remarks(search)]))
    low, high = min(map(_gflops, runs)), max(map(_gflops, runs))
    if high <= _ALIKE * low:
        amount = f"{_text(high)} GFLOPs an image" + ("" if _text(low) == _text(high) else ", to within 1%")
        sentence = f"Every run with a score takes {amount}, so cost does not set them apart."
        return Section(_TITLE, [Paragraph(" ".join([sentence, *_limit_remarks(search)]))])

    complete = [run for run in runs if run.state == "complete"]
    front, limit = _front(complete), search.settings.max_gflops

    def paint(axes: Axes) -> None:
        for state, colour in (("pruned", MUTED), ("complete", ACCENT)):
            dots(axes, [_point(trial) for trial in trials if trial.state == state], colour, state)
        dots(axes, [*map(_point, defaults)], RIVAL, "defaults", "D")
        dots(axes, [*map(_point, zero_shot)], RIVAL, "zero-shot", "^")
        if front:
            costs, scores = zip(*map(_point, front), strict=True)
            label = "best for its cost"
            axes.step(costs, scores, "o-", where="post", color=ACCENT, linewidth=1, ms=9, mfc="none", label=label)
        if limit:
            axes.axvline(limit, color=CUT, linewidth=1, linestyle="--", label="limit")
        _scale(axes, max(high, limit or 0) / low)

    svg = draw(paint, "GFLOPs an image", f"Validation {metric(search)} (%)")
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
