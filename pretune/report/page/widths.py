"""How much room a table needs. The page has no scripts to measure with, and stacks the cells of one that lacks it."""

import math
from unicodedata import east_asian_width

from pretune.report.page.blocks import Matrix, Table
from pretune.report.sheets import Sheet, cell_text
from pretune.report.tables import printable

LONG_TEXT = 24
"""A cell of more characters wraps."""

# In rem, as the style sheet has them.
_PAGE = 62
_CHARACTER = 0.48  # a digit's width in the tables' font
_PADDING, _INDENT = 0.9, 0.55
_LONG_CELL = 11
_STRIP, _STRIP_LABEL = 6, 5
_MATRIX_CELL, _MATRIX_LABEL = 2.2, 9


def fits_the_page(sheet: Sheet) -> bool:
    return sum(_columns(sheet)) <= _PAGE


def needed_width(block: Table | Matrix) -> int:
    """Return it in rem."""
    if isinstance(block, Matrix):
        label = min(max(map(_text_width, block.names)), _MATRIX_LABEL) + _PADDING
        count = _text_width(str(max(map(max, block.counts)))) + _PADDING
        width = label + len(block.names) * max(count, _MATRIX_CELL)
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
