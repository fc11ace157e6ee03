"""What a page is made of. All text in these is plain, and the template escapes it."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, Self

from matplotlib.ticker import MaxNLocator

from pretune.report.sheets import Sheet

TableName = Literal[
    "comparisons",
    "standings",
    "reruns",
    "budget",
    "paper-table",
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
        return cls(first.title, blocks, files, first.layout)
