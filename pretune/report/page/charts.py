"""Matplotlib's part: small SVG figures that stay legible on a phone. No user's text is ever drawn here."""

import io
from collections.abc import Callable, Sequence

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

ACCENT, MUTED, BEST, RIVAL, CUT = "#2563a8", "#a6adb7", "#d9730d", "#30363d", "#b4413c"

_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "pretune",
    "text.parse_math": False,
    "font.size": 9,
    "font.sans-serif": ["Arial", "Liberation Sans", "Helvetica", "DejaVu Sans"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": MUTED,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#eceef1",
    "xtick.color": "#5b6470",
    "ytick.color": "#5b6470",
    "legend.frameon": False,
    "legend.columnspacing": 1.2,
    "legend.handletextpad": 0.4,
}
# Beyond so many, dots are smaller as a bitmap than as shapes.
_CROWD = 300


def draw(paint: Callable[[Axes], None], x: str, y: str, height: float = 3.5) -> bytes:
    # From the defaults, since a user's matplotlibrc may ask for LaTeX or a dark ground.
    with matplotlib.style.context(["default", _STYLE]):
        figure = Figure((4.6, height), layout="constrained")
        axes = figure.add_subplot(xlabel=x, ylabel=y)
        paint(axes)
        handles, labels = axes.get_legend_handles_labels()
        if legend := dict(zip(labels, handles, strict=True)):
            figure.legend([*legend.values()], [*legend], loc="outside upper center", ncols=3)
        figure.savefig(file := io.BytesIO(), format="svg", dpi=150, metadata={"Date": None, "Creator": None})
    return file.getvalue()


def dots(axes: Axes, points: Sequence[tuple[float, float]], colour: str, label: str = "", marker: str = "o") -> None:
    if points:
        xs, ys = zip(*points, strict=True)
        crowded = len(points) > _CROWD
        full_size = 5 if marker == "o" else 6.5
        size, alpha = (2.5, 0.6) if crowded else (full_size, 0.9)
        axes.plot(xs, ys, marker, color=colour, ms=size, mew=0, alpha=alpha, label=label, rasterized=crowded)
