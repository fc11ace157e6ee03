"""What a page is made of: plain blocks, which the template escapes, and small SVG charts, which hold no user's text.

The page has no scripts to measure with, so a table says how much room it needs, and stacks its cells if it lacks that.
"""

import io
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, Self
from unicodedata import east_asian_width

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from pretune.report.sheets import Sheet, cell_text, printable

TableName = Literal[
    "comparisons",
    "standings",
    "reruns",
    "budget",
    "paper-table",
    "differences",
    "ablation",
    "searches",
    "spreads",
    "leaderboard",
    "pareto-front",
    "costs",
    "rungs",
    "importance",
    "effects",
    "nearest-words",
    "class-gains",
    "confusions",
    "classes",
    "reliability",
    "learning-curve",
    "suspected-labels",
    "space-versions",
]
Tone = Literal["accent", "muted", "good", "bad"]

LONG_TEXT = 24
"""A cell of more characters wraps."""

# In rem, as the style sheet has them.
_PAGE = 62
_CHARACTER = 0.48  # a digit's width in the tables' font
_PADDING, _INDENT = 0.9, 0.55
_LONG_CELL = 11
_STRIP, _STRIP_LABEL = 6, 5
_MATRIX_CELL, _MATRIX_LABEL = 2.2, 8  # a longer name wraps

ACCENT, MUTED, WINNER, RIVAL, CUT = "#2563a8", "#a6adb7", "#d9730d", "#30363d", "#b4413c"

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


@dataclass(frozen=True)
class Paragraph:
    """A paragraph or a heading."""

    text: str
    style: Literal["plain", "lead", "quiet", "notice", "heading"] = "plain"


@dataclass(frozen=True)
class Mark:
    """A value or an interval, as it is drawn in a strip."""

    shape: Literal["dot", "line", "bar"]
    start: float
    end: float
    tone: Tone


@dataclass(frozen=True)
class Strips:
    """A chart with a strip in each row of a table. Its labels are the table's cells, so they can be any text."""

    rows: list[list[Mark]]
    low: float
    high: float

    @classmethod
    def around_zero(cls, rows: list[list[Mark]]) -> Self:
        ends = [0, *(end for marks in rows for mark in marks for end in (mark.start, mark.end))]
        return cls(rows, min(ends), max(ends))

    @cached_property
    def ticks(self) -> list[float]:
        """Round values, of which the first and the last are the axis's ends."""
        locator = MaxNLocator(4, steps=[1, 2, 5, 10], integer=True)
        return [float(tick) for tick in locator.tick_values(self.low, max(self.high, self.low + 1))]

    def place(self, value: float) -> float:
        """Return a percentage of the strip's width."""
        return round(100 * (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0]), 1)


@dataclass(frozen=True)
class Table:
    """A sheet as the page shows it, perhaps with a strip beside each row."""

    sheet: Sheet
    caption: str = ""
    strips: Strips | None = None
    strong: int | None = None
    """The row to stress."""
    limit: int = 40
    """The page shows no more rows. The section's files have them all."""


@dataclass(frozen=True)
class Matrix:
    """Counts of images by their class and their answer, each shaded by its share of its class."""

    names: list[str]
    counts: list[list[int]]
    sizes: list[int]
    caption: str


@dataclass(frozen=True)
class Chart:
    """A drawn figure, with a description for those who cannot see it."""

    svg: bytes
    description: str
    caption: str = ""


@dataclass(frozen=True)
class Tile:
    """An image's thumbnail, with its class and the wrong answer that it was given."""

    image: bytes
    format: Literal["png", "jpeg"]
    path: str
    truth: str
    mistake: str


@dataclass(frozen=True)
class Gallery:
    """Images that were given a wrong answer. `mistaken_by` stands before each of those."""

    title: str
    mistaken_by: str
    tiles: list[Tile]
    names_files: bool = False


@dataclass(frozen=True)
class Columns:
    """Blocks side by side, where the screen is wide enough."""

    blocks: list["Block"]


Block = Paragraph | Table | Matrix | Chart | Gallery | Columns


@dataclass(frozen=True)
class Section:
    """The blocks under one title, and the sheets that are written as files beside the page."""

    title: str
    blocks: list[Block]
    files: dict[TableName, Sheet] = field(default_factory=dict)
    layout: Literal["wide", "half", "folded"] = "wide"
    note: str = ""
    """What goes into those files with them."""
    runs: str = ""
    """Which runs it shows."""

    @classmethod
    def absent(cls, title: str, why: str, layout: Literal["wide", "half"] = "wide") -> Self:
        return cls(title, [Paragraph(why, "quiet")], layout=layout)

    @classmethod
    def joined(cls, by_data: dict[str, Self]) -> Self:
        """Return one section for several data sets, with a heading for each and their names in its sheets."""
        first, *others = by_data.values()
        if not others:
            return first
        blocks = [block for name, each in by_data.items() for block in (Paragraph(name, "heading"), *each.blocks)]
        files: dict[TableName, Sheet] = {}
        for name, each in by_data.items():
            for table, sheet in each.files.items():
                joint = files.setdefault(table, Sheet(["Data", *sheet.headings], []))
                joint.rows.extend([name, *row] for row in sheet.rows)
        return cls(first.title, blocks, files, first.layout, runs=first.runs)


def fits_the_page(sheet: Sheet) -> bool:
    return sum(_columns(sheet)) <= _PAGE


def needed_width(block: Table | Matrix) -> int:
    """Return it in rem."""
    if isinstance(block, Matrix):
        count = _text_width(str(max(map(max, block.counts)))) + _PADDING
        width = _MATRIX_LABEL + len(block.names) * max(count, _MATRIX_CELL)
    else:
        first, *others = _columns(Sheet(block.sheet.headings, block.sheet.rows[: block.limit]))
        width = sum(others) + (_STRIP_LABEL + _STRIP if block.strips else first)
    return math.ceil(width)


def _columns(sheet: Sheet) -> list[float]:
    widths = []
    for column, heading in enumerate(sheet.headings):
        texts = [cell_text(row[column]) for row in sheet.rows]
        cells = [_LONG_CELL if len(text) > LONG_TEXT else _text_width(text) + _PADDING for text in texts]
        words = [_text_width(word) + _PADDING for word in heading.split()]
        is_indented = column and sheet.is_numeric(column - 1) and not sheet.is_numeric(column)
        widths.append(max([*cells, *words], default=0) + (_INDENT if is_indented else 0))
    return widths


def _text_width(text: str) -> float:
    return _CHARACTER * sum(map(_characters, printable(text)))


def _characters(character: str) -> float:
    """Return its width in digits."""
    if east_asian_width(character) in "WF" or character in "MWmw@%":
        return 1.8
    if character.isupper():
        return 1.3
    return 0.6 if character in " .,:'-iljt" else 1


def draw(paint: Callable[[Axes], None], x: str, y: str, height: float = 3.5) -> bytes:
    # From the defaults, since a user's matplotlibrc may ask for LaTeX or a dark ground.
    with matplotlib.style.context(["default", _STYLE]):
        figure = Figure((4.6, height), layout="constrained")
        axes = figure.add_subplot(xlabel=x, ylabel=y)
        paint(axes)
        handles, labels = axes.get_legend_handles_labels()
        if legend := dict(zip(labels, handles, strict=True)):
            figure.legend([*legend.values()], [*legend], loc="outside upper center", ncols=3)
        figure.savefig(
            file := io.BytesIO(), format="svg", dpi=150, transparent=True, metadata={"Date": None, "Creator": None}
        )
    return file.getvalue()


def dots(axes: Axes, points: Sequence[tuple[float, float]], colour: str, label: str = "", marker: str = "o") -> None:
    if points:
        xs, ys = zip(*points, strict=True)
        crowded = len(points) > _CROWD
        full_size = 5 if marker == "o" else 6.5
        size, alpha = (2.5, 0.6) if crowded else (full_size, 0.9)
        axes.plot(xs, ys, marker, color=colour, ms=size, mew=0, alpha=alpha, label=label, rasterized=crowded)
