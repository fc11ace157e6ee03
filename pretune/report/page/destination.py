"""The report's folder, and which files in it an earlier report wrote."""

import re
from collections.abc import Iterable
from pathlib import Path

from pretune.ownership import Receipt

PAGE_FILE = "report.html"

_FOOTER = b"<footer>Made by pretune "
_TABLES = re.compile(rb"<span>([a-z, -]+) \(\.csv, \.md, \.tex\)</span>")
_BEGINNINGS = {"csv": rb"[^\n]*,select_on\n", "md": rb"\| ", "tex": rb"% Needs \\usepackage\{booktabs\}"}


def report_receipt(out: Path, sources: Iterable[str]) -> Receipt:
    """A table of an earlier report may have become the search's data."""
    return Receipt("report", out, [*map(Path, sources)], _named_by_the_page)


def table_files(table: str) -> list[str]:
    return [f"{table}.{ending}" for ending in _BEGINNINGS]


def _named_by_the_page(out: Path) -> list[Path]:
    """Recognise a report that has no receipt. Its page names its tables."""
    page = out / PAGE_FILE
    html = page.read_bytes() if page.is_file() else b""
    if _FOOTER not in html:
        return []
    tables = [table for listed in _TABLES.findall(html) for table in listed.decode().split(", ")]
    files = [out / name for table in tables for name in table_files(table)]
    return [page, *filter(_looks_like_a_table, files)]


def _looks_like_a_table(file: Path) -> bool:
    beginning = _BEGINNINGS[file.suffix.removeprefix(".")]
    return file.is_file() and bool(re.match(beginning, file.read_bytes()))
