"""A sheet as CSV, Markdown and LaTeX. In each, users' text stays text and numbers stay numbers."""

import csv
import io
import re
from collections.abc import Iterator, Sequence

from pretune.decision.groups import Spread
from pretune.report.sheets import Cell, Number, Sheet, cell_text
from pretune.report.tables import printable, spreadsheet_text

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
    }
)


def as_csv(sheet: Sheet) -> str:
    """A column of spreads becomes two: its means and its standard deviations."""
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
    rows = [map(_markdown, sheet.headings), rule, *(map(_markdown, row) for row in sheet.rows)]
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([*lines, *(["", *map(_markdown, notes)] if notes else []), ""])


def as_latex(sheet: Sheet, notes: Sequence[str] = ()) -> str:
    columns = "".join("r" if sheet.is_numeric(column) else "l" for column in range(len(sheet.headings)))
    rows: list[Sequence[Cell]] = [sheet.headings, *sheet.rows]
    head, *body = (" & ".join(map(_latex, row)) + r" \\" for row in rows)
    comments = [f"% {printable(note)}" for note in (r"Needs \usepackage{booktabs}.", *notes)]
    table = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", head, r"\midrule", *body, r"\bottomrule"]
    return "\n".join([*comments, *table, r"\end{tabular}", ""])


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
    return "--" if cell is None else re.sub("^-", "$-$", cell_text(cell)).replace("±", r"$\pm$")
