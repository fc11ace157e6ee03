"""Tables apart from any medium, and for the terminal, CSV, Markdown and LaTeX. In each, users' text stays text."""

import csv
import io
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, groupby, zip_longest
from typing import Self

from rich import box
from rich.table import Table
from rich.text import Text

from pretune.config.space import Space
from pretune.data.labels import spreadsheet_text
from pretune.decision.groups import Figures, GroupSummary, Spread
from pretune.decision.verdict import Verdict
from pretune.decision.wording import spread_text
from pretune.formatting import SCORE_HEADINGS, percent, signed_text
from pretune.store.run import settings_text

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")

TICK = "✓"
_LATEX_COLUMNS = 12
_GREEK = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau upsilon phi chi psi "
    "omega Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega"
)
# pdflatex knows these only as mathematics.
_SYMBOLS = dict(zip("αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ", _GREEK.split(), strict=True))
_SYMBOLS |= {TICK: "surd", "≤": "leq", "≥": "geq", "≠": "neq", "≈": "approx", "∞": "infty", "★": "star", "⊕": "oplus"}

_MARKDOWN = re.compile(r"[\\`*_\[\]<>|~&$@]|:(?=\S)")
_LATEX = str.maketrans(
    {
        **{special: f"\\{special}" for special in "&%$#_{}"},
        # At the start of a row, these would be read as arguments of the row's end before it.
        **{special: f"{{{special}}}" for special in "[]*"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "`": r"\textasciigrave{}",
        "'": r"\textquotesingle{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        **{letter: rf"$\{name}$" for letter, name in _SYMBOLS.items()},
    }
)


def table(headings: Sequence[str], rows: Iterable[Sequence[str]] = ()) -> Table:
    """A heading that starts with `>` makes a column of numbers. Text that does not fit is folded, never cut."""
    grid = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for heading in headings:
        numeric = heading.startswith(">")
        grid.add_column(
            Text("\n".join(map(printable, heading.removeprefix(">").split("\n")))),
            justify="right" if numeric else "left",
            no_wrap=numeric,
            overflow="fold",
        )
    for row in rows:
        grid.add_row(*(Text(printable(cell)) for cell in row))
    return grid


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


@dataclass(frozen=True)
class Number:
    """A cell's number that is no percentage. People read its text, and programs its value."""

    value: float
    text: str

    def __str__(self) -> str:
        return self.text


Cell = str | int | float | Number | Spread | None
"""A float is a percentage."""


@dataclass(frozen=True)
class Sheet:
    """Headings and rows of values, from which the terminal, the page and the files each make their table."""

    headings: list[str]
    rows: list[list[Cell]]
    groups: list[str] = field(default_factory=list)
    """For each column, the heading above its own, such as its data set. The first columns have an empty one."""
    bold: frozenset[tuple[int, int]] = frozenset()
    """The rows and columns of the best figures."""
    rules: frozenset[int] = frozenset()
    """The rows that begin a new part of the table."""

    def flat(self) -> Self:
        """Return it with one line of headings."""
        headings = [f"{group} {own}".strip() for group, own in zip_longest(self.groups, self.headings, fillvalue="")]
        return replace(self, headings=headings, groups=[])

    def spans(self) -> list[tuple[str, int]]:
        """Return each group with its number of columns."""
        return [(group, len([*columns])) for group, columns in groupby(self.groups)]

    def blocks(self, columns: int) -> list[Self]:
        """Cut it between its groups into sheets of about so many grouped columns, each with the first columns."""
        names = [*filter(None, dict.fromkeys(self.groups))]
        if not names:
            return [self]
        parts = math.ceil(len(names) / max(1, columns // max(map(self.groups.count, names))))
        size = math.ceil(len(names) / parts)
        return [self._only({"", *names[first : first + size]}) for first in range(0, len(names), size)]

    def _only(self, groups: set[str]) -> Self:
        kept = [column for column, group in enumerate(self.groups) if group in groups]
        return replace(
            self,
            headings=[self.headings[column] for column in kept],
            rows=[[row[column] for column in kept] for row in self.rows],
            groups=[self.groups[column] for column in kept],
            bold=frozenset((row, kept.index(column)) for row, column in self.bold if column in kept),
        )

    def is_numeric(self, column: int) -> bool:
        return not any(isinstance(row[column], str) for row in self.rows)


def cell_text(cell: Cell) -> str:
    if isinstance(cell, Spread):
        return spread_text(cell)
    if isinstance(cell, float):
        return percent(cell)
    return "-" if cell is None else str(cell)


def signed(points: float) -> Number:
    return Number(round(points, 2), signed_text(points))


def is_numbered(standing: GroupSummary) -> bool:
    """Tell whether a trial is known only by its number. With an equal budget, each value's best has that name."""
    return standing.name == f"trial {standing.trial}"


def standings_sheet(verdict: Verdict, space: Space) -> Sheet:
    balanced = verdict.metric == "balanced"
    val = f"Val {SCORE_HEADINGS[verdict.val_metric]}"
    tests = ["Test balanced", "Test accuracy"] if balanced else ["Test Base", "Test New", "Test H", "Test All"]

    def test_scores(test: Figures) -> list[Cell]:
        return [test.balanced, test.base] if balanced else [test.base, test.new, test.h, test.all]

    rows: list[list[Cell]] = [
        [
            each.name,
            each.runs,
            each.val,
            *test_scores(each.test),
            "" if each.kind == "zeroshot" else settings_text(each.params, space.searched),
        ]
        for each in verdict.standings
    ]
    return Sheet(["Configuration", "Runs", val, *tests, "Settings"], rows)


def datasets_sheet(standings: list[GroupSummary], space: Space) -> Sheet:
    """Return test scores as papers give them: a row for each configuration on each data set, and for its average."""
    balanced, several = any(each.test.balanced for each in standings), any(each.datasets for each in standings)
    shots = len({each.shots for each in standings} - {None}) > 1
    scores = ["Balanced", "Accuracy"] if balanced else ["Base", "New", "H of means", "Mean of Hs", "H by seed", "All"]
    wanted = {"Shots": shots, "Data": several, "Mean of Hs": several}
    headings = [name for name in ("Configuration", "Shots", "Data", "Runs", *scores) if wanted.get(name, True)]

    def rows(each: GroupSummary) -> Iterator[list[Cell]]:
        name = (settings_text(each.params, space.searched) if is_numbered(each) else "") or each.name
        parts: list[tuple[str, Figures, float | None]] = [(data, part, None) for data, part in each.datasets.items()]
        for data, part, mean_of_hs in [*parts, ("average", each.test, each.mean_of_hs)]:
            cells: dict[str, Cell] = {"Configuration": name, "Shots": each.shots, "Data": data, "Runs": each.runs}
            cells |= {"Balanced": part.balanced, "Accuracy": part.base, "Base": part.base, "New": part.new}
            cells |= {"H of means": part.h_of_means, "Mean of Hs": mean_of_hs, "H by seed": part.h, "All": part.all}
            yield [cells[heading] for heading in headings]

    return Sheet(headings, [row for each in standings for row in rows(each)])


def as_csv(sheet: Sheet) -> str:
    """A column of spreads becomes two: its means and its standard deviations."""
    sheet = sheet.flat()
    paired = [any(isinstance(row[column], Spread) for row in sheet.rows) for column in range(len(sheet.headings))]

    def fields(row: Sequence[Cell]) -> Iterator[str | float | None]:
        for cell, pair in zip(row, paired, strict=True):
            if isinstance(cell, Spread):
                yield from (cell.mean, cell.sd)
            elif pair:
                yield from (_field(cell), None)
            else:
                yield _field(cell)

    writer = csv.writer(file := io.StringIO(), lineterminator="\n")
    writer.writerow(
        _field(heading + part)
        for heading, pair in zip(sheet.headings, paired, strict=True)
        for part in ((" mean", " sd") if pair else ("",))
    )
    writer.writerows(map(fields, sheet.rows))
    return file.getvalue()


def as_markdown(sheet: Sheet, notes: Sequence[str] = ()) -> str:
    rule = ["---:" if sheet.is_numeric(column) else "---" for column in range(len(sheet.headings))]
    rows = [[*map(_markdown, sheet.flat().headings)], rule, *_body(sheet, _markdown, "**{}**")]
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([*lines, *(["", *map(_markdown, notes)] if notes else []), ""])


def as_latex(sheet: Sheet, notes: Sequence[str] = ()) -> str:
    """Many data sets stand in blocks, one below the other, so that the table fits a page's width."""
    blocks = sheet.blocks(_LATEX_COLUMNS)
    widest = max(blocks, key=lambda block: len(block.headings))
    columns = "".join("r" if widest.is_numeric(column) else "l" for column in range(len(widest.headings)))
    comments = [f"% {printable(note)}" for note in (r"Needs \usepackage{booktabs}.", *notes)]
    lines = [line for block in blocks for line in (r"\midrule", *_latex_block(block))][1:]
    return "\n".join(
        [*comments, rf"\begin{{tabular}}{{{columns}}}", r"\toprule", *lines, r"\bottomrule", r"\end{tabular}", ""]
    )


def _latex_block(sheet: Sheet) -> Iterator[str]:
    def line(cells: Iterable[str]) -> str:
        return " & ".join(cells) + r" \\"

    if spans := sheet.spans():
        ends = accumulate(span for _, span in spans)
        yield line(rf"\multicolumn{{{span}}}{{c}}{{{_latex(group)}}}" for group, span in spans)
        yield " ".join(
            rf"\cmidrule(lr){{{end - span + 1}-{end}}}" for (group, span), end in zip(spans, ends, strict=True) if group
        )
    yield line(map(_latex, sheet.headings))
    for at, cells in enumerate(_body(sheet, _latex, r"\textbf{{{}}}")):
        yield from [r"\midrule"] if not at or at in sheet.rules else []
        yield line(cells)


def _body(sheet: Sheet, spelled: Callable[[Cell], str], bold: str) -> Iterator[list[str]]:
    for at, row in enumerate(sheet.rows):
        yield [
            bold.format(spelled(cell)) if (at, column) in sheet.bold else spelled(cell)
            for column, cell in enumerate(row)
        ]


def _field(cell: str | float | Number | None) -> str | float | None:
    if isinstance(cell, str):
        return spreadsheet_text(printable(cell))
    if isinstance(cell, Number):
        return cell.value
    return round(cell, 2) if isinstance(cell, float) else cell


def _markdown(cell: Cell) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", printable(cell_text(cell)))


def _latex(cell: Cell) -> str:
    if isinstance(cell, str):
        return re.sub("-(?=-)", "-{}", printable(cell).translate(_LATEX))
    return "--" if cell is None else re.sub("^[-+]", r"$\g<0>$", cell_text(cell)).replace("±", r"$\pm$")
