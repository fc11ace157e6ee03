"""A paper's figures, as PDF files as wide as a column: test scores against the shots, and against single parameters."""

import io
import math
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from itertools import cycle

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pretune.config.space import Space
from pretune.decision.table import Line, Table, figure_of, name_of, varied_in
from pretune.formatting import SCORE_NAMES
from pretune.kinds import Value
from pretune.report.runs import is_number
from pretune.report.sheets import printable
from pretune.store.run import brief

_WIDTH, _HEIGHT, _LEGEND_LINE = 3.3, 2.2, 0.14  # inches
_LEGEND_CHARACTERS = 56
_MOST_SERIES = 16
_LOGARITHMIC_FROM = 8
# Okabe and Ito's colours, which colour-blind readers can tell apart. The markers serve in black and white.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_MARKERS = "os^Dv<>PX"
_STYLE = {
    "pdf.fonttype": 42,  # publishers refuse Type 3
    "text.parse_math": False,
    "font.size": 8,
    "legend.fontsize": 7,
    "legend.frameon": False,
    "legend.columnspacing": 1.0,
    "legend.handlelength": 1.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e6e6e6",
    "grid.linewidth": 0.5,
}


@dataclass(frozen=True)
class Plot:
    """Some series of lines against one quantity, on one column of the table."""

    x: str
    column: str
    series: list[tuple[str, dict[Value, Line]]]


def plots_of(table: Table) -> dict[str, Plot]:
    """Return them by their files' names. The shots get one for each data set too."""
    plots = {}
    if series := _against_shots(table):
        datasets = table.search.manifest.datasets
        plots["shots.pdf"] = Plot("Shots for each class", table.average, series)
        plots |= {f"shots-{name}.pdf": Plot("Shots for each class", name, series) for name in datasets if datasets[1:]}
    for name in table.search.manifest.given if table.search.settings.is_grid else ():
        if series := _against(name, table):
            plots[f"parameter-{name}.pdf"] = Plot(name, table.average, series)
    return plots


def _against_shots(table: Table) -> list[tuple[str, dict[Value, Line]]]:
    series = defaultdict[str, dict[Value, Line]](dict)
    for line in table.lines:
        if line.shots is not None:
            series[line.name][line.shots] = line
    return [*series.items()] if table.has_several_shots else []


def _against(parameter: str, table: Table) -> list[tuple[str, dict[Value, Line]]]:
    """Lines that differ in nothing else that the user gave form a series."""
    lines = [line for line in table.lines if line.group.kind == "trial" and parameter in line.group.params]
    others = [name for name in varied_in(table.search, [line.group.params for line in lines]) if name != parameter]
    series: dict[Hashable, tuple[str, dict[Value, Line]]] = {}
    for line in lines:
        params, row = line.group.params, line.row
        if row and (
            parameter in Space.of_document(row.parameters).searched
            or any(parameter in each for each in row.data.values())
        ):
            continue
        given = (
            {name: value for name, value in row.parameters.items() if name != parameter}
            if row
            else {name: params.get(name) for name in others}
        )
        name = (
            ", ".join(mark for mark in row.name.split(", ") if not mark.startswith(f"{parameter}="))
            if row
            else name_of(params, others)
        )
        name += f", {line.shots} shots" if table.has_several_shots else ""
        _, points = series.setdefault(repr((given, row and row.data, line.shots)), (name, {}))
        points[params[parameter]] = line
    return [(name, points) for name, points in series.values() if len(points) > 1]


def as_pdf(plot: Plot, table: Table) -> bytes:
    """The bars are the standard deviations over the seeds. The first series are drawn, as many as can be told apart."""
    series = plot.series[:_MOST_SERIES]
    zero_shot = [line for line in table.lines if line.group.kind == "zeroshot"][:1]
    names = [*map(printable, [*(name for name, _ in series), *(line.name for line in zero_shot)])]
    columns = max(1, min(3, _LEGEND_CHARACTERS // (max(map(len, names)) + 6)))
    # From the defaults, since a user's matplotlibrc may ask for LaTeX or a dark ground.
    with matplotlib.style.context(["default", _STYLE]):
        figure = Figure((_WIDTH, _HEIGHT + _LEGEND_LINE * math.ceil(len(names) / columns)), layout="constrained")
        title = f"{SCORE_NAMES[table.metric]} (%), {plot.column}"
        axes = figure.add_subplot(xlabel=plot.x, ylabel=title[0].upper() + title[1:])
        places = _laid_out(axes, [*dict.fromkeys(value for _, points in series for value in points)])
        handles = []
        for (_, points), colour, marker in zip(series, cycle(_COLOURS), cycle(_MARKERS)):
            xs, ys, bars = zip(
                *sorted((places[value], *_point(line, plot, table)) for value, line in points.items()), strict=True
            )
            axes.errorbar(xs, ys, bars, fmt="none", ecolor=colour, elinewidth=0.6, capsize=1.5, capthick=0.6, alpha=0.6)
            handles += axes.plot(xs, ys, color=colour, marker=marker, markersize=3.5, linewidth=1.1)
        handles += [
            axes.axhline(_point(line, plot, table)[0], color="grey", linestyle="--", linewidth=0.9)
            for line in zero_shot
        ]
        figure.legend(handles, names, loc="outside upper center", ncols=columns)
        figure.savefig(file := io.BytesIO(), format="pdf", metadata={"CreationDate": None, "Creator": None})
    return file.getvalue()


def _point(line: Line, plot: Plot, table: Table) -> tuple[float, float]:
    figures = line.figures[plot.column]
    figure, spread = figure_of(figures, table.metric), getattr(figures, table.metric)
    return math.nan if figure is None else figure, (spread and spread.sd) or 0


def _laid_out(axes: Axes, values: list[Value]) -> dict[Value, float]:
    """Give each value a tick, and return its place. Words stand evenly, after any numbers."""
    numbers = sorted(value for value in values if is_number(value))
    places: dict[Value, float] = {value: value for value in numbers}
    if len(numbers) < len(values):
        places = {value: at for at, value in enumerate([*numbers, *(each for each in values if not is_number(each))])}
    elif 0 < numbers[0] <= numbers[-1] / _LOGARITHMIC_FROM:
        axes.set_xscale("log")
    labels = [printable(brief(value)) for value in places]
    is_crowded = sum(map(len, labels)) > _LEGEND_CHARACTERS * 2 // 3
    axes.set_xticks(
        [*places.values()], labels, rotation=30 if is_crowded else 0, ha="right" if is_crowded else "center"
    )
    axes.minorticks_off()
    return places
